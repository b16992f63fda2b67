"""Converts the state of one parameter: its step count and its rule's arrays."""

import math
from functools import partial

import torch

from . import format
from .errors import listed
from .reader import MAX_STEP, SavedTensor
from .rules import RULES, StateDict, moments_of
from .tensors import flat, real_shape, state_like
from .writer import Array

MU_PRODUCT = "mu_product"
#: What an array has one number for, where that is not each element.
_EXTENTS = {MU_PRODUCT: "tensor", "row_var": "row", "col_var": "column"}
#: For each rule, its first array that can have a number for each element.
_FULL = [next(a for a in rule.arrays if a not in _EXTENTS) for rule in RULES.values()]


def layout_in(state: StateDict) -> torch.Tensor | None:
    """A tensor with the shape and type that a state shows its parameter to have, if it does."""
    held = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
    if {"row_var", "col_var"} <= held.keys():
        rows, columns = held["row_var"], held["col_var"]
        return rows.new_empty(()).expand(rows.shape[:-1] + columns.shape[-1:])
    return next((held[name] for name in _FULL if name in held), None)


def shape_of(array: str, like: torch.Tensor) -> list[int]:
    """The shape in which PyTorch holds an array of the parameter `like`."""
    shape, extent = list(like.shape), _EXTENTS.get(array)
    if extent in ("row", "column"):
        shape[-1 if extent == "row" else -2] = 1
    return [] if extent == "tensor" else shape


def _length_of(array: str, like: torch.Tensor) -> int:
    """The length in a checkpoint, where a tensor with no elements has only empty arrays."""
    is_reduced = array in _EXTENTS and like.numel() > 0
    return math.prod(shape_of(array, like) if is_reduced else real_shape(like))


def _first_values(array: str, group: StateDict, length: int) -> torch.Tensor:
    """An array before the first step."""
    value = group["initial_accumulator_value"] if array == "sum" else array == MU_PRODUCT
    return torch.full((length,), float(value), dtype=torch.float32, device="cpu")


def _check_parameter(name: str, rule: str, like: torch.Tensor) -> None:
    if rule in ("adafactor", "muon") and like.is_complex():
        raise ValueError(f"{name!r} is complex, which PyTorch's {RULES[rule].kind} does not take")
    if rule == "muon" and like.ndim != 2:
        raise ValueError(f"{name!r} has {like.ndim} axes, and PyTorch's Muon takes only two")


def _check_state(name: str, rule: str, state: StateDict, shapes: dict[str, list[int]]) -> None:
    if kept := state.keys() & {format.MASTER, format.AVERAGE}:
        raise ValueError(
            f"{name!r} has {listed(kept)}, which the converter cannot carry from "
            "cubestep_torch.optim: load the state dict into an optimizer with "
            'rounding="stochastic" and no average, and convert that optimizer'
        )
    if unknown := state.keys() - {format.STEP, *RULES[rule].arrays}:
        raise ValueError(f"{name!r} has the state {listed(unknown)}, unlike {RULES[rule].kind}")
    for needed in [*shapes, *([format.STEP] if RULES[rule].counts_steps else [])]:
        if needed not in state:
            raise ValueError(f"the state of {name!r} has no {needed}")
    for array, shape in shapes.items():
        found = state[array]
        if not isinstance(found, torch.Tensor):
            raise ValueError(f"{array} of {name!r} is {type(found).__name__}, not a tensor")
        if list(found.shape) != shape:
            raise ValueError(f"{array} of {name!r} is {list(found.shape)}, not {shape}")
        if not (found.is_floating_point() or found.is_complex()):
            raise ValueError(f"{array} of {name!r} is {found.dtype}, not floating point")


def to_cubestep(
    name: str, rule: str, group: StateDict, state: StateDict, like: torch.Tensor, steps: int
) -> tuple[int, dict[str, Array]]:
    """The step count and the arrays. A rule that counts no steps has taken `steps`."""
    _check_parameter(name, rule, like)
    moments = moments_of(group, like.ndim)
    # PyTorch has no state for a parameter that never had a gradient, such as a frozen one.
    if state := {key: value for key, value in state.items() if value is not None}:
        _check_state(name, rule, state, {array: shape_of(array, like) for array in moments})
    # A count of 0 makes cubestep start SGD's momentum afresh, as a missing buffer does in PyTorch.
    step = int(state.get(format.STEP, max(steps, 1) if state else 0 if moments else steps))
    if not 0 <= step <= MAX_STEP:
        raise ValueError(f"the step count of {name!r} is {step}")
    arrays = {}
    for array in moments:
        length = _length_of(array, like)
        first = partial(_first_values, array, group, length)
        values = partial(flat, state[array]) if state and length else first
        arrays[array] = Array(length, values, _EXTENTS.get(array, format.ELEMENT))
    return step, arrays


def _scalar_type() -> torch.dtype:
    """The type in which PyTorch's optimizers keep a step count and NAdam's product."""
    return torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32


def _restored(saved: SavedTensor, array: str, group: StateDict, like: torch.Tensor) -> torch.Tensor:
    if array not in _EXTENTS:
        return state_like(saved.array(array), like)
    shape, length = shape_of(array, like), _length_of(array, like)
    values = saved.uncut(array, _EXTENTS[array], length) if length else None
    values = _first_values(array, group, math.prod(shape)) if values is None else values
    return values.view(shape).to(_scalar_type() if array == MU_PRODUCT else like.dtype)


def to_torch(saved: SavedTensor, rule: str, group: StateDict, like: torch.Tensor) -> StateDict:
    """The state of the parameter `like`. It is empty if PyTorch's would be."""
    name, shape, moments = saved.name, real_shape(like), moments_of(group, like.ndim)
    _check_parameter(name, rule, like)
    if saved.total != math.prod(shape):
        raise ValueError(f"{name!r} has {saved.total} elements, not {math.prod(shape)}")
    if saved.shape not in (None, shape):
        raise ValueError(f"{name!r} has the shape {saved.shape} in the file, not {shape}")
    if unknown := saved.arrays.keys() - {*moments, format.WEIGHTS, format.MASTER, format.AVERAGE}:
        raise ValueError(f"{name!r} has the arrays {listed(unknown)}, which its rule does not")
    state = {array: _restored(saved, array, group, like) for array in moments}
    # Adagrad alone makes its state when it is built, and its step fails without one.
    if saved.step == 0 and rule != "adagrad":
        return {}
    if not RULES[rule].counts_steps:
        return state
    return {format.STEP: torch.tensor(saved.step, dtype=_scalar_type(), device="cpu")} | state
