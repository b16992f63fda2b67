"""Moves the state dict of one of PyTorch's schedulers to another step."""

from collections.abc import Sequence
from typing import Any

from .rules import StateDict

#: The keys of a scheduler's state that follow from its position alone.
MOVED_KEYS = {"last_epoch", "_step_count", "T_cur", "T_i"}


def is_scheduler(value: Any) -> bool:
    return isinstance(value, dict) and ("last_epoch" in value or "_schedulers" in value)


def position_of(state: StateDict) -> int:
    """How often the scheduler has stepped. A `ChainedScheduler` leaves the count to its parts."""
    if "last_epoch" in state:
        return int(state["last_epoch"])
    return position_of(state["_schedulers"][0])


def can_move(state: StateDict) -> bool:
    """`ReduceLROnPlateau` cannot move, since its state follows a metric."""
    parts = state.get("_schedulers", [state])
    return all("_schedulers" not in part and "base_lrs" in part for part in parts)


def move(state: StateDict, position: int, rates: Sequence[Any]) -> None:
    """Give `state` the counts of `position` steps, which ended at these rates."""
    if "_milestones" in state:
        _move_sequence(state, position, rates)
    elif "_schedulers" in state:
        steps = position - position_of(state)
        for part in state["_schedulers"]:
            move(part, position_of(part) + steps, rates)
    elif "T_cur" in state:
        _move_restarts(state, position)
    elif "_step_count" in state:
        state["_step_count"] += max(position, 0) - max(position_of(state), 0)
    if "last_epoch" in state:
        state["last_epoch"] = position
    state["_last_lr"] = list(rates)


def _move_sequence(state: StateDict, position: int, rates: Sequence[Any]) -> None:
    """Each part of a `SequentialLR` counts from its own milestone, and is at -1 before that."""
    starts = [0, *state["_milestones"]]
    ends = [*state["_milestones"], position + 1]
    for part, start, end in zip(state["_schedulers"], starts, ends, strict=True):
        is_running = start <= position < end
        own = max(min(position, end - 1) - start, -1)
        move(part, own, rates if is_running else part.get("_last_lr", rates))


def _move_restarts(state: StateDict, position: int) -> None:
    """`CosineAnnealingWarmRestarts` keeps its cycle's length, and its place in that cycle."""
    length = state["T_0"]
    place = max(position, 0)
    while place >= length:
        place -= length
        length *= state["T_mult"]
    state["T_cur"] = place
    state["T_i"] = length
