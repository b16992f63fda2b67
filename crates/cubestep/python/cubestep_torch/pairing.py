"""Finds the names of parameters that an optimizer's state knows only by their numbers.

A wrong pairing would train on with no error, so nothing here guesses. Each function returns the
only pairing that is possible under its assumption, or raises `Unpaired`.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from .arrays import layout_in
from .errors import listed
from .rules import StateDict

Shapes = Mapping[str, torch.Size]
#: The shape of each parameter of each group. That of a parameter with no state is not known.
Slots = list[list[torch.Size | None]]


class Unpaired(Exception):
    """No pairing fits, or more than one does."""


class Ambiguous(Unpaired):
    """More than one pairing may fit."""


def slots_of(state_dict: StateDict) -> Slots:
    def shape(number: int) -> torch.Size | None:
        layout = layout_in(state_dict["state"].get(number, {}))
        return None if layout is None else torch.Size(layout.shape)

    return [[shape(number) for number in group["params"]] for group in state_dict["param_groups"]]


def by_shape(slots: Slots, shapes: Shapes) -> list[str]:
    """Assumes nothing, and so needs every shape to be the only one of its kind."""
    names_of = defaultdict(list)
    for name, own in shapes.items():
        names_of[own].append(name)
    names = []
    for number, shape in enumerate(shape for group in slots for shape in group):
        if shape is None:
            raise Ambiguous(f"parameter {number} has no state to know it by")
        if len(names_of[shape]) > 1:
            raise Ambiguous(f"{listed(names_of[shape])} have the same shape")
        if not names_of[shape]:
            raise Unpaired(f"no weight is left for parameter {number}, of shape {list(shape)}")
        names.append(names_of[shape].pop())
    return names


def _earliest(group: list[torch.Size | None], among: list[str], shapes: Shapes) -> list[str]:
    """The first choice of names from `among`, in order, that has the group's shapes."""
    rest, names = iter(among), []
    for shape in group:
        name = next((name for name in rest if shape is None or shapes[name] == shape), None)
        if name is None:
            raise Unpaired("the shapes of its groups do not follow the model's order")
        names.append(name)
    return names


def in_order(slots: Slots, candidates: Sequence[Sequence[str]], shapes: Shapes) -> list[str]:
    """Assumes that each group took some of its `candidates`, and kept their order.

    Any such choice lies between the earliest and the latest one, so a parameter is certain where
    those two agree. It is then no candidate for another group, which may settle more.
    """
    owners: dict[str, int] = {}
    while True:
        names, doubtful, settled = [], [], len(owners)
        for index, (group, own) in enumerate(zip(slots, candidates, strict=True)):
            among = [name for name in own if owners.get(name, index) == index]
            first = _earliest(group, among, shapes)
            last = _earliest(group[::-1], among[::-1], shapes)[::-1]
            owners |= {a: index for a, b in zip(first, last, strict=True) if a == b}
            doubtful += [(a, b) for a, b in zip(first, last, strict=True) if a != b]
            names += first
        if not doubtful:
            return names
        if len(owners) == settled:
            raise Ambiguous("one parameter could be {!r} or {!r}".format(*doubtful[0]))
