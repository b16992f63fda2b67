"""Tells PyTorch's own optimizers from other libraries' namesakes, which compute other numbers."""

import inspect
from collections.abc import Collection

import torch

from .errors import listed
from .rules import DECOUPLED, KINDS, NOT_SETTINGS, RULES, StateDict

#: The keys that schedulers keep in a group. They reach the step only through `lr` and the momentum.
_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}
#: timm's scheduler multiplies a group's `lr` by this key.
_SCHEDULERS |= {"lr_scale"}
#: The usual keys for a program's own description of a group.
_LABELS = {"group_name", "label", "tag", "note", "description", "names", "layer_name"}
#: The wrappers of Accelerate, Lightning and Fabric, which leave the step's numbers as they are.
_WRAPPERS = {"AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"}
#: The module with the step of `cubestep_torch.optim`, which the converter must not import.
_OURS = f"{__package__}.optim.base"


def expect_known_keys(label: str, rule: str, group: StateDict, ignored: Collection[str]) -> None:
    """A state dict does not name its class, so a strange key is the only sign of another class.

    The key's value says nothing: timm's SGDW differs from SGD even with `caution=False`.
    """
    known = {*RULES[rule].defaults, *NOT_SETTINGS, *_SCHEDULERS, *_LABELS, *ignored}
    kind = f"torch.optim.{RULES[rule].kind}"
    if rule == "adam":
        known.add(DECOUPLED)
        kind += " or AdamW"
    unknown = sorted(map(str, group.keys() - known))
    if not unknown:
        return
    raise ValueError(
        f"group {label!r} has the keys {unknown}, which {kind} lacks, so the optimizer may be "
        "another library's, such as timm's, whose steps cubestep would not repeat. Only if the "
        f"class is {kind} and your program added the keys, pass --ignore-key for each "
        "(ignore_keys= in Python)"
    )


def expect_known_parts(state_dict: StateDict, ignored: Collection[str]) -> None:
    """Refuse the state of a wrapper, such as Lookahead's slow weights."""
    numbers = {number for group in state_dict["param_groups"] for number in group["params"]}
    unknown = (state_dict.keys() - {"state", "param_groups"}) | (
        state_dict["state"].keys() - numbers
    )
    if unknown := unknown - set(ignored):
        raise ValueError(
            f"the optimizer's state dict has {listed(unknown)}, which PyTorch's own optimizers do "
            "not save: pass --ignore-key for each only if the steps do not depend on it "
            "(ignore_keys= in Python)"
        )


def _unwrapped(optimizer: object) -> object:
    while any(base.__name__ in _WRAPPERS for base in type(optimizer).__mro__):
        optimizer = getattr(optimizer, "optimizer", None)
    return optimizer


def expect_exact_load(optimizer: torch.optim.Optimizer) -> None:
    """A load gives the state that PyTorch's class has, and cubestep's class may have more."""
    inner = _unwrapped(optimizer)
    if not any(base.__module__ == _OURS for base in type(inner).__mro__):
        return
    options = getattr(inner, "options", {})
    for group in optimizer.param_groups:
        has_average = group.get("average", options.get("average")) is not None
        if has_average or any(own.dtype != torch.float32 for own in group["params"]):
            raise ValueError(
                "a load would round the state of 16-bit parameters, and leave out the optimizer's "
                "own average: load into torch.optim's class on an f32 copy of the model, and pass "
                "that optimizer's state_dict() to load_state_dict()"
            )


def rule_of_class(optimizer: torch.optim.Optimizer) -> str:
    """The rule of a live optimizer, whose `step` must be PyTorch's own, or cubestep's."""
    kind = type(_unwrapped(optimizer))
    described = f"{kind.__module__}.{kind.__name__}"
    for name, rule in RULES.items():
        # An older PyTorch lacks some of the classes.
        base = getattr(torch.optim, rule.kind, None)
        if base is None or not issubclass(kind, base):
            continue
        # PyTorch wraps the `step` of every class for its profiler.
        step = inspect.unwrap(inspect.getattr_static(kind, "step"))
        if step is not inspect.unwrap(base.step) and step.__module__ != _OURS:
            raise ValueError(
                f"{described} has a step of its own, which cubestep would not repeat. If it gives "
                f"the numbers of torch.optim.{rule.kind}, move its state dict into that class"
            )
        return name
    raise ValueError(f"the optimizer is {described}, and none of PyTorch's {KINDS}")
