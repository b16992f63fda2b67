"""The dicts of `optimizer.state`, which notice when a program replaces or removes an entry.

Their tensors are views of the memory that a step works on, so a change in place needs no notice.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

_Class = TypeVar("_Class", bound=type)
_CHANGES = (
    "__setitem__",
    "__delitem__",
    "__ior__",
    "clear",
    "pop",
    "popitem",
    "setdefault",
    "update",
)


class Watch:
    has_seen_change = False


def _watched(cls: _Class) -> _Class:
    def noticing(change: Callable[..., Any]) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            self.watch.has_seen_change = True
            return change(self, *args, **kwargs)

        return method

    for name in _CHANGES:
        setattr(cls, name, noticing(getattr(cls, name)))
    return cls


@_watched
class Entries(dict[str, Any]):
    """One parameter's state. It lacks the `hidden` arrays, which no tensor can be a view of."""

    def __init__(self, watch: Watch, entries: Mapping[str, Any], hidden: list[str]) -> None:
        super().__init__(entries)
        self.watch = watch
        self.hidden = hidden

    def __missing__(self, key: str) -> Any:
        if key in self.hidden:
            raise KeyError(f"{key} is in 8 bits, split or on the host: take it from state_dict()")
        raise KeyError(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Loaded(dict[str, Any]):
    """One parameter's state from a state dict. It hides nothing, so what it lacks starts afresh."""


@_watched
class State(defaultdict[torch.Tensor, Any]):
    def __init__(self, watch: Watch, state: Mapping[torch.Tensor, Any]) -> None:
        super().__init__(dict, state)
        self.watch = watch

    def copy(self) -> Any:
        return defaultdict(dict, self)

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict, dict(self))
