"""Walks over the nested dicts and lists of a saved run."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

#: This bounds the walk over a container that holds itself.
_MAX_DEPTH = 8


@dataclass(frozen=True)
class Item:
    #: The keys from the top down, joined by dots.
    path: str
    holder: Any
    key: Any

    @property
    def value(self) -> Any:
        return self.holder[self.key]


def items_in(root: Any, enters: Callable[[Item], bool]) -> Iterator[Item]:
    """The items of `root`, and those inside each item that `enters` accepts."""

    def walk(holder: Any, prefix: str, depth: int) -> Iterator[Item]:
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        for key in keys:
            item = Item(f"{prefix}{key}", holder, key)
            yield item
            if isinstance(item.value, dict | list) and depth < _MAX_DEPTH and enters(item):
                yield from walk(item.value, f"{item.path}.", depth + 1)

    return walk(root, "", 1)


def words_of(name: object) -> set[str]:
    """The words of a name in snake case or camel case, in lower case."""
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(name))}
