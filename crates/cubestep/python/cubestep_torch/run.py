"""A PyTorch run as it lies on the disk, and the naming of its optimizer's parameters."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from . import pairing
from .average import Average
from .counters import Progress
from .names import matching, plain_names
from .rules import StateDict, rule_of, with_rule
from .state import Restored, expect_pytorchs
from .tensors import Weights

NAMES_HINT = "--names FILE, with a name on each line in the optimizer's order"

#: The buffers of PyTorch's own normalization layers, which a state dict lists among the parameters.
STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True)
class Hints:
    """What the user says about a run that its files do not, by the names of the flags."""

    names: Sequence[str] | None = None
    in_model_order: bool = False
    frozen: Sequence[str] = ()
    tied: Sequence[tuple[str, str]] = ()
    groups: Sequence[str] | None = None
    rule: str | None = None
    model_key: str | None = None
    optimizer_keys: Sequence[str] = ()
    trust_pickle: bool = False
    ignore_keys: Sequence[str] = ()
    model: Path | None = None
    average_key: str | None = None
    no_average: bool = False
    steps: int | None = None
    weights: Path | None = None
    weights_layout: str | None = None
    counters: Mapping[str, int] = field(default_factory=dict)
    transpose: Sequence[str] | None = None
    rename: Sequence[tuple[str, str]] = ()

    def renamed(self, name: str) -> str:
        for old, new in self.rename:
            name = name.replace(old, new) if old else new + name
        return name


@dataclass
class Order:
    """What is known about the order in which a model lists its parameters."""

    #: The weights that may be parameters, in that order. Tied weights have their first name.
    names: list[str]
    #: The names that each group was chosen from, if the program that made the groups is known.
    recipe: list[list[str]] | None = None
    #: Why the order is not known, if it is not. `names` are then in no order.
    unknown: str | None = None
    #: What else would help, as the end of a sentence.
    advice: str = ""


@dataclass
class Run(ABC):
    optimizer: StateDict
    #: The model's state dict. Tied weights share their memory.
    weights: dict[str, torch.Tensor]
    scaler: StateDict | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    #: The steps of the training loop, skipped ones included.
    steps: int | None = None
    #: The rule of a state that does not say whether it is Adam's or AdamW's.
    rule: str | None = None

    @abstractmethod
    def order(self, hints: Hints) -> Order:
        """Called only if the optimizer's state has no names."""

    @abstractmethod
    def average(self, trained: Collection[str]) -> Average | None:
        """The run's average of the weights, which has each of the `trained` ones."""

    @abstractmethod
    def set_average(self, trained: Collection[str], values: Weights, count: int) -> None:
        """Replace the average by `values`, which come from `count` updates."""

    @abstractmethod
    def restart_average(self, trained: Collection[str], weights: Weights) -> None:
        """Let the average start again at `weights`, if the run has an average."""

    @abstractmethod
    def save(self, restored: Restored, progress: Progress, out: Path) -> None:
        """Write the run with its `weights` as they now are, and the rest from `restored`."""

    def named_optimizer(self, hints: Hints) -> StateDict:
        """The optimizer's state dict, with a name for every parameter."""
        rule = hints.rule or self.rule
        groups = [dict(with_rule(group, rule)) for group in self.optimizer["param_groups"]]
        if hints.groups is not None:
            if len(hints.groups) != len(groups):
                raise ValueError(f"--groups needs {len(groups)} names, one for each group")
            groups = [own | {"name": name} for own, name in zip(groups, hints.groups, strict=True)]
        # An optimizer of another kind is refused before the user is asked for its names.
        expect_pytorchs(self.optimizer | {"param_groups": groups}, hints.ignore_keys)
        for group in groups:
            rule_of(group)
        is_named = all("param_names" in group or not group["params"] for group in groups)
        if hints.names is not None or not is_named:
            found = self._recover_names(hints) if hints.names is None else hints.names
            count = sum(len(group["params"]) for group in groups)
            if len(found) != count:
                raise ValueError(f"--names has {len(found)} names, and the optimizer needs {count}")
            names = iter(found)
            for group in groups:
                group["param_names"] = [next(names) for _ in group["params"]]
        return self.optimizer | {"param_groups": groups}

    def _recover_names(self, hints: Hints) -> list[str]:
        order, slots = self.order(hints), pairing.slots_of(self.optimizer)
        frozen = self.frozen(hints, order.names)
        shapes = {name: self.weights[name].shape for name in order.names if name not in frozen}
        is_ordered = order.unknown is None and hints.in_model_order
        recipes = [] if order.recipe is None else [order.recipe]
        recipes += [[order.names] * len(slots)] if is_ordered else []

        failures: list[pairing.Unpaired] = []
        for recipe in recipes:
            candidates = [[name for name in own if name in shapes] for own in recipe]
            try:
                return pairing.in_order(slots, candidates, shapes)
            except pairing.Unpaired as failure:
                failures.append(failure)
        try:
            return pairing.by_shape(slots, shapes)
        except pairing.Unpaired as failure:
            failures.append(failure)

        reason, ways = str(failures[0]), []
        if order.unknown is not None:
            reason += f", and {order.unknown}"
        elif recipes and isinstance(failures[0], pairing.Ambiguous):
            ways.append("--frozen PATTERN for the weights that the optimizer does not have")
        elif not is_ordered:
            ways.append("--in-model-order if each group follows the order of model.parameters()")
        raise ValueError(
            f"the optimizer's state has no names, and {reason}: "
            f"pass {', or '.join([*ways, NAMES_HINT])}{order.advice}"
        )

    def frozen(self, hints: Hints, names: Sequence[str]) -> set[str]:
        """Those of `names` that the user says are not the optimizer's."""
        plain, found = plain_names(self.weights), set()
        for pattern in hints.frozen:
            own = {n for n in self.weights if any(fnmatchcase(x, pattern) for x in (n, plain[n]))}
            if not own:
                raise ValueError(f"--frozen {pattern} matches no weight of the model")
            found |= own
        return found.intersection(names)

    def tie(self, hints: Hints) -> None:
        """Make the copies that the user names share their weights' memory again."""
        for pair in hints.tied:
            keys = matching(pair, self.weights.keys())
            copy, name = (keys.get(own) for own in pair)
            if copy is None or name is None or not self.weights[copy].equal(self.weights[name]):
                raise ValueError(f"--tied {'='.join(pair)} does not name two equal weights")
            self.weights[copy] = self.weights[name]


def memory_of(tensor: torch.Tensor) -> object:
    """A key that two tensors have in common if they are tied."""
    if tensor.layout != torch.strided or tensor.numel() == 0:
        return id(tensor)
    return (tensor.data_ptr(), tensor.shape, tensor.stride())


def possible_parameters(weights: dict[str, torch.Tensor]) -> list[str]:
    """The keys of a state dict, less known buffers and the later names of tied weights."""
    first: dict[object, str] = {}
    for name, tensor in weights.items():
        if (tensor.is_floating_point() or tensor.is_complex()) and not name.endswith(STATISTICS):
            first.setdefault(memory_of(tensor), name)
    return list(first.values())
