"""How a parameter's elements lie in memory, and the checks that a step can take them."""

from dataclasses import dataclass
from typing import Any

import torch

TYPE_NAMES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}


def is_distributed(tensor: torch.Tensor) -> bool:
    """Whether it is a `DTensor`, whose module takes a second to import."""
    return hasattr(tensor, "device_mesh")


def is_flat_shard(parameter: torch.Tensor) -> bool:
    """Whether FSDP1 has flattened the parameter, and may have cut it."""
    return any(getattr(parameter, mark, False) for mark in ("_fsdp_flattened", "_is_flat_param"))


def local(tensor: Any) -> torch.Tensor:
    """The elements that this rank holds."""
    return tensor.to_local() if is_distributed(tensor) else tensor


def check(label: str, tensor: torch.Tensor) -> None:
    """Refuse a tensor that no step can take."""
    own = local(tensor)
    if own.layout != torch.strided:
        raise ValueError(f"{label} is sparse, and cubestep takes only dense tensors")
    if own.dtype not in TYPE_NAMES:
        raise ValueError(f"{label} is {own.dtype}, and not float32, float16 or bfloat16")
    is_nvidia = own.is_cuda and torch.version.hip is None
    if not (own.is_cpu or is_nvidia):
        raise ValueError(f"{label} is on {own.device}, and not on the CPU or an NVIDIA GPU")
    if own.numel() > 0 and own.data_ptr() == 0:
        raise ValueError(f"{label} is a {type(own).__name__} with no memory of its own")
    if is_distributed(tensor) and tensor.device_mesh.device_type != own.device.type:
        raise ValueError(f"{label} is offloaded from its mesh's device: use state_on_host instead")
    if is_distributed(tensor) and any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(f"{label} is a partial sum: redistribute it first")


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill a stretch of memory, in any order of the axes."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return bool(tensor.permute(order).is_contiguous())


@dataclass(frozen=True)
class Layout:
    """All of a parameter that its state depends on. The shape is that of this rank's elements."""

    place: torch.device
    dtype: torch.dtype
    shape: tuple[int, ...]
    #: The strides of the state, if they are not those of a contiguous tensor.
    strides: tuple[int, ...] | None
    #: For a `DTensor`, its mesh and its placements.
    mesh: Any
    placements: tuple[Any, ...]

    @classmethod
    def of(cls, parameter: Any, *, is_elementwise: bool) -> "Layout":
        """An elementwise rule takes the elements as they lie. Others need rows in their order."""
        own = local(parameter)
        keeps_order = is_elementwise and not own.is_contiguous() and _is_dense(own)
        return cls(
            own.device,
            own.dtype,
            tuple(own.shape),
            own.stride() if keeps_order else None,
            getattr(parameter, "device_mesh", None),
            tuple(getattr(parameter, "placements", ())),
        )

    def sharded_axes(self) -> tuple[int, ...]:
        """The axes of the mesh along which ranks hold different elements."""
        return tuple(
            axis
            for axis, placement in enumerate(self.placements)
            if not placement.is_replicate() and self.mesh.size(axis) > 1
        )

    def shaped(self, flat: torch.Tensor) -> torch.Tensor:
        """A view of numbers that lie as the state does, in the parameter's shape."""
        if self.strides is None:
            return flat.view(self.shape)
        return flat.as_strided(self.shape, self.strides)

    def arranged(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` itself if it lies as the state does, or else a copy that does."""
        lies_so = (
            tensor.is_contiguous() if self.strides is None else tensor.stride() == self.strides
        )
        if lies_so and not tensor.is_neg():
            return tensor
        return self.shaped(tensor.new_empty(tensor.numel())).copy_(tensor)

    def distributed(self, tensor: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        """This rank's `tensor`, as a `DTensor` like `parameter` if that is one."""
        if self.mesh is None:
            return tensor
        return torch.distributed.tensor.DTensor.from_local(
            tensor.to(self.place),
            self.mesh,
            self.placements,
            shape=parameter.shape,
            stride=parameter.stride(),
        )
