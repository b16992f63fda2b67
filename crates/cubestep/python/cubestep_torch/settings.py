"""Converts the settings of a parameter group. A few mean something else on each side."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from . import extras
from .errors import listed
from .reader import SavedGroup
from .rules import DECOUPLED, RULES, StateDict, rule_of

_ADJUSTMENTS = ("original", "match_rms_adamw", "spectral_unclamped")
#: Settings that change a rule's formula, and that a checkpoint has only where they are on.
_ONLY_CUBESTEPS = ("cautious_weight_decay", "normuon")
#: What cubestep takes for Adafactor's first `eps` if it is null. PyTorch asks the parameter's type.
_EPSILON = torch.finfo(torch.float32).eps


def _plain(key: str, value: Any, default: Any) -> Any:
    """`value` in the type of `default`, since cubestep does not take a 1 for true."""
    if isinstance(default, tuple):
        return tuple(_plain(key, own, like) for own, like in zip(value, default, strict=True))
    if isinstance(default, bool):
        return bool(value)
    if key == "adjust_lr_fn":
        if value not in (None, *_ADJUSTMENTS):
            raise ValueError(f"{key} is {value!r}")
        return value or default
    if value is None and default is None:
        return None
    is_count = isinstance(default, int)
    if not math.isfinite(value := float(value)) or (is_count and (value < 0 or value % 1)):
        raise ValueError(f"{key} is {value}")
    return int(value) if is_count else value


def _settings(label: str, rule: str, group: Mapping[str, Any]) -> dict[str, Any]:
    """Exactly the settings of the rule that PyTorch has, as plain values."""
    defaults = RULES[rule].defaults
    try:
        return {key: _plain(key, group.get(key, own), own) for key, own in defaults.items()}
    except (TypeError, ValueError) as error:
        raise ValueError(f"group {label!r} has a setting that is not valid: {error}") from error


def to_cubestep(label: str, rule: str, group: StateDict, types: set[torch.dtype]) -> dict[str, Any]:
    """The settings in a checkpoint, for a group whose parameters have these types."""
    settings = _settings(label, rule, group)
    if rule == "adafactor" and settings["eps"][0] is None and types - {torch.float32}:
        if len(types) > 1:
            raise ValueError(
                f"group {label!r} has parameters of {listed(types)}, so Adafactor's eps[0] of None "
                "is no one number: set it, or give each type its own group"
            )
        settings["eps"] = (torch.finfo(*types).eps, settings["eps"][1])
    return settings


def _adafactor_eps(eps: tuple[Any, float], old: StateDict, types: set[torch.dtype]) -> Any:
    """The same `eps` for PyTorch. It has a `None` if either side had, and that means the same."""
    first = _EPSILON if eps[0] is None else eps[0]
    is_implied = all(torch.finfo(dtype).eps == first for dtype in types)
    return (None if is_implied and None in (eps[0], old["eps"][0]) else first, eps[1])


def _muon_settings(
    label: str, saved: Mapping[str, Any], is_transposed: bool | None
) -> dict[str, Any]:
    """Muon's settings, with those that only cubestep has put into PyTorch's terms."""
    own = RULES["muon"].own | dict(saved)
    if own["maximize"]:
        raise ValueError(f"group {label!r} has maximize, which PyTorch's Muon lacks")
    if schedule := own["ns_schedule"]:
        if not isinstance(schedule, list) or any(triple != schedule[0] for triple in schedule):
            raise ValueError(
                f"the ns_schedule of group {label!r} changes from step to step, and PyTorch's Muon "
                "has only one triple of ns_coefficients"
            )
        own |= {"ns_coefficients": schedule[0], "ns_steps": len(schedule)}
    settings = _settings(label, "muon", own)
    has_outputs_first = (own["output_axis"] == "first") != is_transposed
    # Only this adjustment of the rate treats a matrix's rows and columns alike.
    is_symmetric = settings["adjust_lr_fn"] == "match_rms_adamw"
    if not (has_outputs_first or is_symmetric or is_transposed is None):
        raise ValueError(
            f"group {label!r} has the output_axis {own['output_axis']!r}, which gives the columns "
            "of PyTorch's matrices, and PyTorch's Muon takes their rows: if the model holds the "
            "transposes, pass --transpose PATTERN (transpose=[...] in Python)"
        )
    return settings


def _expect_adjustment(label: str, name: str, old: StateDict) -> None:
    """PyTorch's Muon checks the name only when it is built. Later it takes any other for none."""
    if name == old["adjust_lr_fn"]:
        return
    try:
        torch.optim.Muon([torch.zeros(1, 1)], adjust_lr_fn=name)
    except ValueError as error:
        raise ValueError(
            f"group {label!r} has the adjust_lr_fn {name!r}, which torch {torch.__version__} "
            "lacks: install a newer one"
        ) from error


def _in_type_of(like: Any, value: Any) -> Any:
    """A setting as the optimizer held it before. A rate or a beta may be a tensor."""
    if isinstance(value, tuple):
        return tuple(_in_type_of(*pair) for pair in zip(like, value, strict=True))
    if like is None and value == "original":
        return None
    return torch.full_like(like, value) if isinstance(like, torch.Tensor) else value


def advice_on_rule(group: StateDict, found: str) -> str:
    """The end of the message for a group that has the rule `found` in the checkpoint."""
    is_assumed = {found, rule_of(group)} == {"adam", "adamw"} and DECOUPLED not in group
    return f": pass --rule {found} if it is that in PyTorch too" if is_assumed else ""


def in_torch_terms(label: str, saved: SavedGroup, is_transposed: bool | None) -> dict[str, Any]:
    """A checkpoint's settings for one tensor. `is_transposed` is `None` for an empty group."""
    for key in _ONLY_CUBESTEPS:
        if saved.settings.get(key):
            raise ValueError(f"group {label!r} has {key}, which PyTorch's rule lacks")
    known = (RULES[saved.rule].defaults | RULES[saved.rule].own).keys()
    # As in cubestep, an unknown key beside a missing one is taken for a misspelling.
    if saved.settings.keys() - known and known - saved.settings.keys():
        raise ValueError(f"group {label!r} has the unknown {listed(saved.settings.keys() - known)}")
    if saved.rule == "muon":
        return _muon_settings(label, saved.settings, is_transposed)
    return _settings(label, saved.rule, saved.settings)


def to_torch(
    label: str, old: StateDict, settings: StateDict, carried: StateDict, types: set[torch.dtype]
) -> StateDict:
    """The group `old`, whose parameters have these types, with the checkpoint's settings."""
    rule = rule_of(old)
    if rule == "muon":
        _expect_adjustment(label, settings["adjust_lr_fn"], old)
    if rule == "adafactor":
        settings = settings | {"eps": _adafactor_eps(settings["eps"], old, types)}
    # A tensor of the optimizer's own is already on the right device.
    group = old | carried | {key: old[key] for key in settings if extras.holds_tensor(old.get(key))}
    return group | {key: _in_type_of(group.get(key), value) for key, value in settings.items()}
