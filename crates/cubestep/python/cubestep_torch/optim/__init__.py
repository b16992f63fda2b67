"""PyTorch's optimizers, with cubestep's step. A program changes one import:

    from cubestep_torch.optim import AdamW

The manual is `docs/pytorch.md`.
"""

from .base import Optimizer, Summary
from .recipe import from_recipe
from .rules import (
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Adan,
    Lamb,
    Lion,
    Muon,
    NAdam,
    RAdam,
    RMSprop,
)

__all__ = [
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Adan",
    "Lamb",
    "Lion",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Summary",
    "from_recipe",
]
