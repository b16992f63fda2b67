"""Finds the average of the weights in a file of `torch.save`, where each library has its place."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from .average import COUNT, Average
from .errors import listed
from .items import items_in, words_of
from .tensors import Weights

#: Where `to-torch` puts an average for which the file has no place.
OWN_KEY = "cubestep_average"

_WORDS = {"ema", "avg", "average", "averaged", "averages", "swa", "shadow"}


@dataclass(frozen=True)
class AveragePlace:
    path: str
    #: The second model's state dict. Some libraries keep a list, whose tensors have no names.
    state: Any
    #: The dict that has the count of updates, if there is such a count.
    counter: dict[str, Any] | None = None

    def read(self) -> Average:
        named = self.state.items() if isinstance(self.state, dict) else ()
        weights = {k: v for k, v in named if isinstance(v, torch.Tensor) and k != COUNT}
        return Average(weights, None if self.counter is None else int(self.counter[COUNT]))

    def set_count(self, count: int) -> None:
        if self.counter is not None:
            old = self.counter[COUNT]
            is_tensor = isinstance(old, torch.Tensor)
            self.counter[COUNT] = torch.full_like(old, count) if is_tensor else count


def is_average(path: str, state: Any) -> bool:
    """Whether a state dict's name or its own keys show it to be an average."""
    return not _WORDS.isdisjoint(words_of(path)) or (isinstance(state, dict) and COUNT in state)


def other_models(
    saved: dict[Any, Any], weights: Weights, taken: Collection[object]
) -> list[AveragePlace]:
    """Each dict or list that has tensors of the shapes of `weights`, outside the parts `taken`."""
    shapes = {tensor.shape for tensor in weights.values() if tensor.ndim > 0}
    skipped = set(map(id, taken))
    places = []
    for item in items_in(saved, enters=lambda item: id(item.value) not in skipped):
        state = item.value
        if id(state) in skipped or not isinstance(state, dict | list):
            continue
        values = state.values() if isinstance(state, dict) else state
        if any(isinstance(value, torch.Tensor) and value.shape in shapes for value in values):
            # Lightning's StochasticWeightAveraging keeps the count beside the state dict.
            holders = [own for own in (state, item.holder) if isinstance(own, dict)]
            counter = next((own for own in holders if COUNT in own), None)
            places.append(AveragePlace(item.path, state, counter))
    return places


def averages_among(places: list[AveragePlace], key: str | None) -> list[AveragePlace]:
    """The place called `key`, or else all that look like averages."""
    if key is None:
        return [place for place in places if is_average(place.path, place.state)]
    chosen = [place for place in places if place.path == key]
    if not chosen:
        paths = [place.path for place in places]
        raise ValueError(f"--average-key {key} is none of the file's other models, {listed(paths)}")
    return chosen
