"""Which of cubestep's rules a parameter group has, and that rule's settings and arrays."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from .errors import listed, warn

StateDict = dict[str, Any]

#: The settings of Adam and AdamW.
SETTINGS = ("lr", "betas", "eps", "weight_decay", "amsgrad", "maximize")

_ADAM = dict(zip(SETTINGS, (1e-3, (0.9, 0.999), 1e-8, 0.0, False, False), strict=True))
#: Each rule's settings, with the defaults that cubestep gives to those that a file lacks.
DEFAULTS: dict[str, dict[str, Any]] = {
    "adam": _ADAM,
    "adamw": _ADAM | {"weight_decay": 0.01},
    "sgd": {
        "lr": 1e-3,
        "momentum": 0.0,
        "dampening": 0.0,
        "weight_decay": 0.0,
        "nesterov": False,
        "maximize": False,
    },
}
DECOUPLED = "decoupled_weight_decay"


def group_name(index: int, group: StateDict) -> str:
    """A parameter group's own "name", or else "default" for the first and "group1" and so on."""
    return str(group.get("name", f"group{index}" if index else "default"))


def group_names(state_dict: StateDict) -> list[str]:
    names = [group_name(*indexed) for indexed in enumerate(state_dict["param_groups"])]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(
            f'several groups are called {listed(repeated)}: give each its own "name" key, '
            "or pass --groups"
        )
    return names


def _has_settings_of(rule: str, group: StateDict) -> bool:
    # The oldest versions of PyTorch have no `maximize`.
    return DEFAULTS[rule].keys() - {"maximize"} <= group.keys()


def rule_of(group: StateDict) -> str:
    """The rule of a group of a state dict, which does not name the optimizer's class."""
    if _has_settings_of("sgd", group) and "betas" not in group:
        return "sgd"
    if not _has_settings_of("adam", group):
        keys = ", ".join(sorted(map(str, group.keys() - {"params", "param_names"})))
        raise ValueError(f"the optimizer is not AdamW, Adam or SGD: its settings are {keys}")
    if DECOUPLED in group:
        return "adamw" if group[DECOUPLED] else "adam"
    # Before that key, the two classes differed only in the order of their settings.
    if ",amsgrad,foreach,maximize," in f",{','.join(map(str, group))},":
        return "adamw"
    if group["weight_decay"]:
        warn(f"a group with no {DECOUPLED} is taken as Adam's: pass --rule adamw if it is AdamW's")
    return "adam"


def with_rule(group: StateDict, rule: str | None) -> StateDict:
    """The group, marked as Adam's or AdamW's unless it says so itself."""
    if rule is None or DECOUPLED in group or not _has_settings_of("adam", group):
        return group
    return group | {DECOUPLED: rule == "adamw"}


def moments_of(group: StateDict) -> list[str]:
    """The names of the arrays that each parameter of a group has."""
    if "betas" not in group:
        return ["momentum_buffer"] if group["momentum"] else []
    return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]


def _plain(key: str, value: Any, default: Any) -> Any:
    """`value` in the type of `default`, since cubestep does not take a 1 for true."""
    if isinstance(default, tuple):
        return tuple(_plain(key, own, like) for own, like in zip(value, default, strict=True))
    if isinstance(default, bool):
        return bool(value)
    if not math.isfinite(value := float(value)):
        raise ValueError(f"{key} is {value}")
    return value


def settings_of(label: str, rule: str, group: Mapping[str, Any]) -> dict[str, Any]:
    """Exactly the rule's settings, as plain numbers."""
    try:
        return {key: _plain(key, group.get(key, own), own) for key, own in DEFAULTS[rule].items()}
    except (TypeError, ValueError) as error:
        raise ValueError(f"group {label!r} has a setting that is no number: {error}") from error


def in_type_of(like: Any, value: Any) -> Any:
    """A setting as the optimizer held it before. A rate or a beta may be a tensor."""
    if isinstance(value, tuple):
        return tuple(in_type_of(*pair) for pair in zip(like, value, strict=True))
    return torch.full_like(like, value) if isinstance(like, torch.Tensor) else value
