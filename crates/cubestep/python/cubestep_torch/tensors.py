"""Turns PyTorch's tensors into flat f32 arrays, and back."""

from collections.abc import Mapping

import torch

Weights = Mapping[str, torch.Tensor]


def check_supported(name: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ValueError(f"{name!r} has no values yet")
    if hasattr(tensor, "full_tensor"):
        raise ValueError(f"{name!r} is a DTensor: gather the full state dicts, and convert those")
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.layout != torch.strided:
        raise ValueError(f"{name!r} is {tensor.dtype} in {tensor.layout}, not dense floating point")


def real_shape(tensor: torch.Tensor) -> list[int]:
    """The shape in a checkpoint. PyTorch's optimizers also step a complex number as two reals."""
    return [*tensor.shape, *([2] if tensor.is_complex() else [])]


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of the elements in row-major order, in f32 on the CPU."""
    # SGD's momentum is sparse if the gradients are.
    tensor = tensor.detach().to_dense().resolve_conj()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.to("cpu", torch.float32, copy=True).reshape(-1).contiguous()


def shaped(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The reverse of `flat`, as a view of `values`."""
    values = values.view(real_shape(like))
    return torch.view_as_complex(values) if like.is_complex() else values


def state_like(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`values` as an optimizer would hold them for the parameter `like`, but on the CPU.

    Fused optimizers walk a parameter and its state through memory side by side, so both must have
    the same strides.
    """
    return torch.empty_like(like, device="cpu").copy_(shaped(values, like))


def assign(weights: Weights, loaded: Weights) -> None:
    """Copy in place, so that tied weights follow."""
    with torch.no_grad():
        for name, values in loaded.items():
            weights[name].copy_(values)
