"""What PyTorch saves and cubestep has no field for, such as a scheduler's `initial_lr`.

It travels as JSON in one item of the user's metadata, which a program that saves the metadata it
loaded hands back.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .errors import warn
from .rules import DECOUPLED, NOT_SETTINGS, RULES, StateDict

KEY = "cubestep_torch"

#: These keys belong to the optimizer that loads.
_NOT_CARRIED = NOT_SETTINGS | {DECOUPLED}

_SCALER_DEFAULTS = {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": 2000}


def holds_tensor(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(holds_tensor, value))
    return isinstance(value, torch.Tensor)


def _encode(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        return {"tensor": value.tolist(), "dtype": str(value.dtype).removeprefix("torch.")}
    if isinstance(value, tuple):
        return {"tuple": _encode(list(value))}
    if isinstance(value, list):
        return [_encode(item) for item in value]
    if isinstance(value, dict):
        return {"dict": _encode(list(value.items()))}
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(type(value).__name__)


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return torch.tensor(value["tensor"], dtype=getattr(torch, value["dtype"]), device="cpu")
    return tuple(_decode(value["tuple"])) if "tuple" in value else dict(_decode(value["dict"]))


def of_group(label: str, rule: str, group: StateDict) -> dict[str, Any]:
    """The keys of a group that are not the rule's, and those of its settings that are tensors."""
    extras = {}
    for key, value in group.items():
        if key not in _NOT_CARRIED and (key not in RULES[rule].defaults or holds_tensor(value)):
            try:
                extras[key] = _encode(value)
            except TypeError as error:
                warn(f"{key!r} of group {label!r} is left out, since a file holds no {error}")
    return extras


@dataclass(frozen=True)
class Extras:
    #: The extra keys of each group.
    groups: dict[str, StateDict] = field(default_factory=dict)
    #: The scaler's settings, where they are not the defaults.
    scaler: StateDict = field(default_factory=dict)
    #: Whether the step counts leave out the steps in PyTorch, whose SGD and Muon count none.
    is_uncounted: bool = False
    #: By how many updates an `AveragedModel` was behind the largest step count.
    unaveraged_steps: int = 0


def pack(
    groups: Mapping[str, dict[str, Any]],
    scaler: StateDict | None,
    *,
    is_uncounted: bool,
    unaveraged_steps: int,
) -> dict[str, str]:
    """The item of metadata, or none if there is nothing to carry."""
    changed = {
        key: scaler[key] for key, own in _SCALER_DEFAULTS.items() if scaler and scaler[key] != own
    }
    extras = {
        "groups": {label: own for label, own in groups.items() if own},
        "scaler": changed,
        "uncounted": is_uncounted,
        "unaveraged_steps": unaveraged_steps,
    }
    return {KEY: json.dumps(extras)} if any(extras.values()) else {}


def unpack(metadata: Mapping[str, str]) -> Extras:
    if KEY not in metadata:
        return Extras()
    try:
        extras = json.loads(metadata[KEY])
        groups = {
            label: {key: _decode(value) for key, value in own.items() if key not in _NOT_CARRIED}
            for label, own in extras["groups"].items()
        }
        return Extras(
            groups=groups,
            scaler=dict(extras["scaler"]),
            is_uncounted=bool(extras.get("uncounted")),
            unaveraged_steps=int(extras.get("unaveraged_steps", 0)),
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"the metadata {KEY!r} is not the converter's own: {error!r}") from error
