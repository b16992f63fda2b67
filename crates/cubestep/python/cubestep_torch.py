"""Convert between cubestep checkpoints and the state of PyTorch's optimizers.

As a module, `save` and `load` take a live model and its optimizer. As a script, it converts files,
and the checkpoint folders of Hugging Face's Trainer:

    python cubestep_torch.py from-torch train.pt optimizer.safetensors
    python cubestep_torch.py to-torch train.pt optimizer.safetensors --out resumed.pt

The code is in the package `_cubestep_torch`, and the manual is `docs/pytorch-checkpoints.md`.
"""

from _cubestep_torch.command import main
from _cubestep_torch.format import VERSION
from _cubestep_torch.live import load, named_state, parameter_names, save
from _cubestep_torch.names import expect_names, members
from _cubestep_torch.rules import SETTINGS, StateDict, group_name, moments_of, rule_of
from _cubestep_torch.state import read, write
from _cubestep_torch.tensors import Weights, assign, flat

__all__ = [
    "SETTINGS",
    "VERSION",
    "StateDict",
    "Weights",
    "assign",
    "expect_names",
    "flat",
    "group_name",
    "load",
    "main",
    "members",
    "moments_of",
    "named_state",
    "parameter_names",
    "read",
    "rule_of",
    "save",
    "write",
]

if __name__ == "__main__":
    main()
