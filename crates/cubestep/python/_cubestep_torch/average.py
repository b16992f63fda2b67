"""cubestep's average of the weights, which PyTorch keeps in a second model and in no optimizer."""

from collections.abc import Mapping

import torch

from . import format
from .errors import listed, warn
from .reader import SavedTensor
from .tensors import Weights, flat, real_shape, shaped


def averaged(tensors: Mapping[str, SavedTensor], weights: Weights, target: Weights) -> Weights:
    """The new values of the second model `target`. With no average, it takes `weights`."""
    if not any(format.AVERAGE in saved.arrays for saved in tensors.values()):
        raise ValueError(f"the checkpoint has no {format.AVERAGE}")
    values = {}
    for key, saved in tensors.items():
        if key not in target or real_shape(target[key]) != real_shape(weights[key]):
            raise ValueError(f"the model for the average has no {key!r} of the model's shape")
        current = flat(weights[key])
        if format.AVERAGE in saved.arrays:
            average = saved.array(format.AVERAGE)
            # An element whose bits are all zero has not started.
            current = average.where(average.view(torch.int32) != 0, current)
        values[key] = shaped(current, target[key])
    return values


def warn_of_average(tensors: Mapping[str, SavedTensor]) -> None:
    if names := [saved.name for saved in tensors.values() if format.AVERAGE in saved.arrays]:
        warn(
            f"the {format.AVERAGE} of {listed(names)} are left out: cubestep_torch.load(..., "
            "average=second_model) reads them"
        )
