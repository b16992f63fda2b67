"""`python -m cubestep_torch`, or with no installation `python PATH/cubestep_torch`."""

import sys
from pathlib import Path

if not __package__:
    # Python has put this folder on the path, where its files would hide packages of their names.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from cubestep_torch.command import main

main()
