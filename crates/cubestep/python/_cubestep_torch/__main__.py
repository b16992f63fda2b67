"""`python -m cubestep_torch`, once the package is installed."""

from _cubestep_torch.command import main

main()
