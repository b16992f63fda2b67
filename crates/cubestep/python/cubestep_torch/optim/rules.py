"""An optimizer for each rule. Those that PyTorch has are subclasses of its own, so they have the
arguments, the defaults and the checks of the version that is installed.
"""

import inspect
import json
from collections.abc import Collection
from typing import Any, ClassVar

import torch

from .. import settings
from ..rules import DECOUPLED, NOT_SETTINGS, RULES, StateDict
from . import choices, native
from .base import Optimizer
from .binding import plain


def _spelled_out(rule: str, given: StateDict) -> StateDict:
    """Every setting that `rule` has in Rust: those that are `given`, and the defaults."""
    recipe = json.dumps({"rule": {rule: given}}, default=float)
    tensor: StateDict = {"name": "any", "aliases": [], "shape": [2, 2], "layer": None}
    spelled: StateDict = json.loads(native.resolve(recipe, json.dumps([tensor])))[0]["rule"]
    return {key: tuple(own) if isinstance(own, list) else own for key, own in spelled[rule].items()}


class _PyTorchRule(Optimizer):
    rule: ClassVar[str]
    __signature__: ClassVar[inspect.Signature | None]

    def __init_subclass__(cls) -> None:
        """Let `help` and tools that read arguments see PyTorch's, and then cubestep's."""
        if _PyTorchRule not in cls.__bases__:
            cls.__signature__ = None
            return
        theirs = inspect.signature(cls.__bases__[-1]).parameters.values()
        keyword = inspect.Parameter.KEYWORD_ONLY
        ours = [inspect.Parameter(name, keyword, default=None) for name in sorted(choices.OPTIONS)]
        cls.__signature__ = inspect.Signature([*theirs, *ours])

    def add_param_group(self, param_group: StateDict) -> None:
        # PyTorch takes any key, so a setting that only Rust's rule has would be ignored.
        only_ours = _spelled_out(self.rule, {}).keys() - self.defaults.keys()
        if isinstance(param_group, dict) and (ignored := only_ours & param_group.keys()):
            raise ValueError(f"PyTorch's rule has no {min(ignored)}: set that in from_recipe")
        super().add_param_group(param_group)

    def setting_names(self, group: StateDict) -> Collection[str]:
        return self.defaults.keys()  # type: ignore[no-any-return]

    def rule_of(self, index: int, dtype: torch.dtype) -> tuple[str, StateDict]:
        group = self.param_groups[index]
        rule = self.rule
        if rule in ("adam", "adamw"):
            rule = "adamw" if group[DECOUPLED] else "adam"
        # A later PyTorch may have a setting that changes the formula.
        for name in self.defaults.keys() - {*RULES[rule].defaults, *NOT_SETTINGS, DECOUPLED}:
            if group.get(name):
                raise ValueError(f"group {index} has {name}, which cubestep's {rule} lacks")
        return rule, settings.to_cubestep(str(index), rule, group, {dtype})


class _OwnRule(Optimizer):
    """The keyword arguments are the settings that the rule has in Rust, with their defaults."""

    rule: ClassVar[str]

    def __init__(self, params: Any, lr: float | None = None, **kwargs: Any) -> None:
        options = {key: kwargs.pop(key) for key in choices.OPTIONS & kwargs.keys()}
        given = kwargs if lr is None else kwargs | {"lr": lr}
        super().__init__(params, _spelled_out(self.rule, given), **options)

    def setting_names(self, group: StateDict) -> Collection[str]:
        # PyTorch adds this key as it unpickles an optimizer.
        return [name for name in self.defaults if name != "differentiable"]

    def rule_of(self, index: int, dtype: torch.dtype) -> tuple[str, StateDict]:
        group = self.param_groups[index]
        return self.rule, {name: plain(group[name]) for name in self.setting_names(group)}


class Adam(_PyTorchRule, torch.optim.Adam):  # type: ignore[misc]
    """`torch.optim.Adam`, with cubestep's step and its further `Options`."""

    rule = "adam"


class AdamW(_PyTorchRule, torch.optim.AdamW):  # type: ignore[misc]
    """`torch.optim.AdamW`, with cubestep's step and its further `Options`."""

    rule = "adamw"


class SGD(_PyTorchRule, torch.optim.SGD):  # type: ignore[misc]
    """`torch.optim.SGD`, with cubestep's step and its further `Options`."""

    rule = "sgd"


class RMSprop(_PyTorchRule, torch.optim.RMSprop):  # type: ignore[misc]
    """`torch.optim.RMSprop`, with cubestep's step and its further `Options`."""

    rule = "rmsprop"


class Adadelta(_PyTorchRule, torch.optim.Adadelta):  # type: ignore[misc]
    """`torch.optim.Adadelta`, with cubestep's step and its further `Options`."""

    rule = "adadelta"


class Adamax(_PyTorchRule, torch.optim.Adamax):  # type: ignore[misc]
    """`torch.optim.Adamax`, with cubestep's step and its further `Options`."""

    rule = "adamax"


class NAdam(_PyTorchRule, torch.optim.NAdam):  # type: ignore[misc]
    """`torch.optim.NAdam`, with cubestep's step and its further `Options`."""

    rule = "nadam"


class RAdam(_PyTorchRule, torch.optim.RAdam):  # type: ignore[misc]
    """`torch.optim.RAdam`, with cubestep's step and its further `Options`."""

    rule = "radam"


class Adafactor(_PyTorchRule, torch.optim.Adafactor):  # type: ignore[misc]
    """`torch.optim.Adafactor`, with cubestep's step and its further `Options`."""

    rule = "adafactor"


class Muon(_PyTorchRule, torch.optim.Muon):  # type: ignore[misc]
    """`torch.optim.Muon`, with cubestep's step and its further `Options`."""

    rule = "muon"


class Lion(_OwnRule):
    """cubestep's Lion, which PyTorch lacks."""

    rule = "lion"


class Adan(_OwnRule):
    """cubestep's Adan, which PyTorch lacks."""

    rule = "adan"


class Lamb(_OwnRule):
    """cubestep's Lamb, which PyTorch lacks."""

    rule = "lamb"


class Adagrad(_PyTorchRule, torch.optim.Adagrad):  # type: ignore[misc]
    """`torch.optim.Adagrad`, with cubestep's step and its further `Options`."""

    rule = "adagrad"

    def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(params, *args, **kwargs)
        # PyTorch has made the sums already, and would hold them beside ours in the first step.
        self.state.clear()

    def share_memory(self) -> None:
        raise NotImplementedError("processes cannot share cubestep's state: use DDP")

    def state_dict(self) -> StateDict:
        """PyTorch's Adagrad needs state for each parameter, even for one that had no gradient."""
        state_dict = super().state_dict()
        for packed, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for number, parameter in zip(packed["params"], group["params"], strict=True):
                if number not in state_dict["state"]:
                    first = torch.full_like(parameter, group["initial_accumulator_value"])
                    state_dict["state"][number] = {"step": torch.tensor(0.0), "sum": first}
        return state_dict
