"""Several of PyTorch's optimizers, such as Muon beside AdamW, as one with all their groups."""

from collections.abc import Iterator, Sequence

from .rules import StateDict


def _is_keyed_by_name(state_dict: StateDict) -> bool:
    return any(isinstance(key, str) for own in state_dict["param_groups"] for key in own["params"])


def numbered(state_dict: StateDict) -> StateDict:
    """A state dict with numbers for keys. That of `get_state_dict`, as for FSDP2, has names."""
    if not _is_keyed_by_name(state_dict):
        return state_dict
    groups = state_dict["param_groups"]
    names = [name for group in groups for name in group["params"]]
    numbers = {name: number for number, name in enumerate(names)}
    return {
        "state": {
            numbers[name]: own for name, own in state_dict["state"].items() if name in numbers
        },
        "param_groups": [
            own
            | {"params": [numbers[name] for name in own["params"]], "param_names": own["params"]}
            for own in groups
        ],
    }


def keyed_as(old: StateDict, new: StateDict) -> StateDict:
    """The reverse of `numbered(old)`, for a state dict with the same groups."""
    if not _is_keyed_by_name(old):
        return new
    names = [name for group in old["param_groups"] for name in group["params"]]
    groups = []
    for before, after in zip(old["param_groups"], new["param_groups"], strict=True):
        own_keys = {key: before[key] for key in ("params", "param_names") if key in before}
        groups.append({key: own for key, own in after.items() if key != "param_names"} | own_keys)
    return {"state": {names[n]: own for n, own in new["state"].items()}, "param_groups": groups}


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
