"""What cubestep adds to the arguments of PyTorch's optimizers."""

import json
from collections.abc import Mapping
from typing import Any, Literal, TypedDict

import torch

from .. import format
from ..rules import StateDict
from . import native


class Choices(TypedDict, total=False):
    """How a parameter is held. A parameter group may have these keys too."""

    moments: Literal["f32", "bf16", "block8"]
    rounding: Literal["master_weights", "stochastic", "split", "split8"]
    f32_below: int
    state_on_host: bool
    average: float | Mapping[str, Any]
    layout: Mapping[str, Any]


class Options(Choices, total=False):
    """The choices, and what holds for the whole optimizer."""

    max_grad_norm: float
    step_in_backward: bool
    seed: int
    host_window: int


CHOICES = frozenset(Choices.__annotations__)
OPTIONS = frozenset(Options.__annotations__)
#: The entry that counts the steps which an average has seen.
AVERAGE_STEPS = "average_steps"
#: The arrays that are f32 in any precision.
_ALWAYS_F32 = {format.STEP, format.MASTER, format.AVERAGE, AVERAGE_STEPS}
_ALWAYS_F32 |= {"mu_product", "row_var", "col_var", "variance_neuron"}


def of_group(options: Mapping[str, Any], group: StateDict) -> StateDict:
    """The choices that the program has made for a group."""
    chosen = {key: group.get(key, options.get(key)) for key in CHOICES}
    return {key: value for key, value in chosen.items() if value is not None}


def for_native(chosen: StateDict) -> StateDict:
    precision = {key: chosen[key] for key in ("moments", "rounding", "f32_below") if key in chosen}
    return {
        "precision": precision | {"on_host": chosen.get("state_on_host", False)},
        "average": chosen.get("average"),
        "layout": chosen.get("layout", {}),
    }


def check(chosen: StateDict) -> None:
    native.check_choices(json.dumps(for_native(chosen)))


def completed(
    chosen: StateDict, dtype: torch.dtype, entries: Mapping[str, Any], *, takes_bf16: bool
) -> StateDict:
    """`chosen`, with the precision that the program has left open.

    The state of 16-bit parameters then takes no more memory than PyTorch's does. But `entries`,
    which are the parameter's present state, keep any f32 that they have.
    """
    if dtype == torch.float32:
        return chosen
    wide = {
        key
        for key, value in entries.items()
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize >= 4
    }
    unasked: StateDict = {"rounding": "master_weights" if format.MASTER in wide else "stochastic"}
    if "moments" not in chosen and takes_bf16 and wide <= _ALWAYS_F32:
        unasked |= {"moments": "bf16", "f32_below": 0}
    return unasked | chosen
