"""Convert between cubestep checkpoints and the state of PyTorch's optimizers.

`save` and `load` take a live model and its optimizer. The command converts files, and the
checkpoint folders of Hugging Face's Trainer:

    cubestep-torch from-torch train.pt optimizer.safetensors
    cubestep-torch to-torch train.pt optimizer.safetensors --out resumed.pt

The manual is `docs/pytorch-checkpoints.md`.
"""

from .live import load, named_state, parameter_names, save
from .state import read, write

__all__ = ["load", "named_state", "parameter_names", "read", "save", "write"]
