"""cubestep's average of the weights, which PyTorch keeps in a second model and in no optimizer."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch

from . import format
from .errors import listed, warn
from .names import matching
from .reader import SavedTensor
from .tensors import Weights, check_supported, flat, real_shape, shaped

#: The buffer in which `AveragedModel` counts its updates. At 0, an update overwrites the average.
COUNT = "n_averaged"


@dataclass(frozen=True)
class Average:
    """The weights of PyTorch's second model."""

    weights: Weights
    #: The updates so far, if the second model counts them.
    count: int | None = None

    @classmethod
    def of(cls, state_dict: Weights) -> "Average":
        weights = {key: values for key, values in state_dict.items() if key != COUNT}
        return cls(weights, int(state_dict[COUNT]) if COUNT in state_dict else None)

    def keys_for(self, weights: Weights, needed: Collection[str]) -> dict[str, str]:
        """The second model's key for each of the first one's `weights` that it has."""
        keys = matching(weights.keys(), self.weights.keys())
        for key in needed:
            if key not in keys or real_shape(self.weights[keys[key]]) != real_shape(weights[key]):
                raise ValueError(f"the model for the average has no {key!r} of the model's shape")
            check_supported(keys[key], self.weights[keys[key]])
        return keys


def stored(average: torch.Tensor) -> torch.Tensor:
    """An average as a checkpoint holds it, where 0 means "not started" and -0 stands for 0."""
    values = flat(average)
    return values.masked_fill_(values == 0, -0.0)


def has_average(tensors: Mapping[str, SavedTensor]) -> bool:
    return any(format.AVERAGE in saved.arrays for saved in tensors.values())


def has_started(tensors: Mapping[str, SavedTensor]) -> bool:
    averaged = (saved for saved in tensors.values() if format.AVERAGE in saved.arrays)
    return any(saved.array(format.AVERAGE).view(torch.int32).any() for saved in averaged)


def averaged(tensors: Mapping[str, SavedTensor], weights: Weights) -> dict[str, torch.Tensor]:
    """The average of each of `tensors`. Where it has not started, it is the `weights`."""
    values = {}
    for key, saved in tensors.items():
        current = flat(weights[key])
        if format.AVERAGE in saved.arrays:
            average = saved.array(format.AVERAGE)
            is_started = average.view(torch.int32) != 0
            if saved.average_owes:
                average = average.lerp(current, saved.average_owes)
            current = average.where(is_started, current)
        values[key] = shaped(current, weights[key])
    return values


def warn_of_average(tensors: Mapping[str, SavedTensor]) -> None:
    if names := [saved.name for saved in tensors.values() if format.AVERAGE in saved.arrays]:
        warn(
            f"the {format.AVERAGE} of {listed(names)} are left out: cubestep_torch.load(..., "
            "average=second_model) reads them"
        )
