"""Several of PyTorch's optimizers, such as Muon beside AdamW, as one with all their groups."""

from collections.abc import Iterator, Sequence

from .rules import StateDict


def _offsets(parts: Sequence[StateDict]) -> Iterator[int]:
    """What is added to each part's numbers for its parameters, so that no two are the same."""
    offset = 0
    for part in parts:
        yield offset
        offset += 1 + max((n for own in part["param_groups"] for n in own["params"]), default=-1)


def _renumbered(state: StateDict, groups: list[StateDict], by: int) -> StateDict:
    """The state dict of `groups` alone, with `by` added to the number of each parameter."""
    numbers = (number for group in groups for number in group["params"])
    return {
        "state": {n + by: state["state"][n] for n in numbers if n in state["state"]},
        "param_groups": [own | {"params": [n + by for n in own["params"]]} for own in groups],
    }


def joined(parts: Sequence[StateDict]) -> StateDict:
    """One state dict with the groups of all `parts`, in order."""
    if not parts:
        raise ValueError("the list of optimizers is empty")
    whole: StateDict = {"state": {}, "param_groups": []}
    for part, offset in zip(parts, _offsets(parts), strict=True):
        moved = _renumbered(part, part["param_groups"], offset)
        whole["state"] |= moved["state"]
        whole["param_groups"] += moved["param_groups"]
    return whole


def split(whole: StateDict, parts: Sequence[StateDict]) -> list[StateDict]:
    """The reverse of `joined(parts)`, for a state dict with the same groups."""
    groups = iter(whole["param_groups"])
    return [
        _renumbered(whole, [next(groups) for _ in part["param_groups"]], -offset)
        for part, offset in zip(parts, _offsets(parts), strict=True)
    ]
