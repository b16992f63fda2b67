"""Small runs that several tests compare."""

from collections.abc import Iterable, Sequence

import torch
from torch.testing import assert_close

SHAPES = [(3,), (70, 91), (2, 4, 3, 3)]


def random(seed: int, shape: Sequence[int], like: torch.Tensor | None = None) -> torch.Tensor:
    values = torch.randn(tuple(shape), generator=torch.Generator().manual_seed(seed))
    return values if like is None else values.to(like.device, like.dtype)


def parameters(
    device: str, dtype: torch.dtype = torch.float32, shapes: Sequence[Sequence[int]] = SHAPES
) -> list[torch.nn.Parameter]:
    values = (random(seed, shape).to(device, dtype) for seed, shape in enumerate(shapes))
    return [torch.nn.Parameter(own) for own in values]


def copies(tensors: Iterable[torch.Tensor]) -> list[torch.nn.Parameter]:
    return [torch.nn.Parameter(own.detach().clone()) for own in tensors]


def tensors_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [own for group in optimizer.param_groups for own in group["params"]]


def give_gradients(tensors: Iterable[torch.Tensor], step: int) -> None:
    for index, own in enumerate(tensors):
        own.grad = random(100 * (step + 1) + index, own.shape, own)


def train(optimizer: torch.optim.Optimizer, steps: Iterable[int]) -> None:
    for step in steps:
        give_gradients(tensors_of(optimizer), step)
        optimizer.step()


def same_bits(got: object, want: object) -> None:
    assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def close(got: object, want: object) -> None:
    assert_close(got, want, rtol=1e-5, atol=2e-6, check_device=False, check_stride=False)
