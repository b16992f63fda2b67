"""Parameters' names, which wrappers such as `torch.compile` and DDP add parts to."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from .errors import listed
from .rules import StateDict

#: The attributes under which wrappers keep a module. No model calls a layer of its own so.
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
#: That of DDP and `DataParallel`, which a model may also use for a layer of its own.
_PARALLEL = "module"
#: What PEFT's names have in a live model, and what they have in its files.
_PEFT = {
    r"\.modules_to_save\.default\.": ".",
    r"\.lora_magnitude_vector\.default\.weight$": ".lora_magnitude_vector",
    r"(\.(?:lora|ia3)_\w+)\.default\b": r"\1",
}


def _without(parts: Collection[str], name: str) -> str:
    *path, last = name.split(".")
    return ".".join([*(part for part in path if part not in parts), last])


def _bare(name: str) -> str:
    """A name with no part that any wrapper could have added."""
    for live, saved in _PEFT.items():
        name = re.sub(live, saved, name)
    return _without({*_WRAPPERS, _PARALLEL}, name)


def plain_names(names: Iterable[str]) -> dict[str, str]:
    """For each name of a whole model, the one that it would have with no wrapper."""
    plain = {name: _without(_WRAPPERS, name) for name in names}
    while plain and all(name.startswith(f"{_PARALLEL}.") for name in plain.values()):
        plain = {name: own.removeprefix(f"{_PARALLEL}.") for name, own in plain.items()}
    return plain


def matching(names: Collection[str], among: Collection[str]) -> dict[str, str]:
    """The name in `among` for each of `names` that has one, however either model was wrapped."""
    if set(names) <= set(among):
        return {name: name for name in names}
    # A layer that is really called "module" is told apart as long as any name needs that.
    ours, theirs = plain_names(names), plain_names(among)
    found = _pair(ours, theirs)
    if len(found) < len(names):
        bare = {name: _bare(name) for name in [*names, *among]}
        loose = _pair({name: bare[name] for name in names}, {name: bare[name] for name in among})
        return max(found, loose, key=len)
    return found


def _pair(ours: dict[str, str], theirs: dict[str, str]) -> dict[str, str]:
    """Pairs the keys whose value is on each side exactly once."""
    on_ours, on_theirs = Counter(ours.values()), Counter(theirs.values())
    back = {value: name for name, value in theirs.items()}
    return {name: back[own] for name, own in ours.items() if on_ours[own] == on_theirs[own] == 1}


def members(group: StateDict) -> dict[str, int]:
    """The name and the index of each parameter of a group."""
    if group["params"] and "param_names" not in group:
        raise ValueError("the optimizer's state has no names: give it model.named_parameters()")
    expect_distinct(group.get("param_names", []))
    return dict(zip(group.get("param_names", []), group["params"], strict=True))


def expect_distinct(names: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"the optimizer has {listed(repeated)} more than once")


def expect_names(what: str, found: set[str], expected: set[str], advice: str = "") -> None:
    if found != expected:
        missing, extra = listed(expected - found), listed(found - expected)
        raise ValueError(
            f"the file's {what} do not fit: it lacks {missing}, and adds {extra}{advice}"
        )
