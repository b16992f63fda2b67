"""A native device, whose memory is PyTorch's and whose work keeps its place in PyTorch's order."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch

from . import native


class Device:
    """The host, or one GPU. All work on a GPU goes on its default stream."""

    _opened: ClassVar[dict[torch.device, "Device"]] = {}
    _lock = threading.Lock()

    @classmethod
    def of(cls, place: torch.device) -> "Device":
        """The one device for `place`, which lasts as long as the process."""
        with cls._lock:
            if place not in cls._opened:
                cls._opened[place] = cls(place)
            return cls._opened[place]

    def __init__(self, place: torch.device) -> None:
        self.place = place
        self._blocks: dict[int, torch.Tensor] = {}
        self._stream = None
        if place.type == "cpu":
            self.native = native.Device(None, self._allocate)
            return
        self._stream = torch.cuda.default_stream(place)
        # Opening a GPU makes it the thread's current one.
        with torch.cuda.device(place):
            self.native = native.Device(place.index, self._allocate)

    def _allocate(self, size: int) -> int:
        """It runs on the native device's thread, whose current stream is the default one."""
        block = torch.empty(size, dtype=torch.uint8, device=self.place)
        self._blocks[block.data_ptr()] = block
        return int(block.data_ptr())

    def free(self) -> None:
        """Leave the blocks that the native device has given up to PyTorch's allocator."""
        for address in self.native.take_freed():
            self._blocks.pop(address, None)

    def view(self, place: tuple[int, int, str], length: int) -> torch.Tensor:
        """`length` elements of a block, as a tensor."""
        address, offset, name = place
        dtype = getattr(torch, name)
        # A view that is made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            return self._blocks[address][offset : offset + length * dtype.itemsize].view(dtype)

    def has_moved(self, addresses: set[int]) -> bool:
        """Whether any of these blocks has new memory, as after `share_memory_`."""
        return any(self._blocks[address].data_ptr() != address for address in addresses)

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self.place and tensor.untyped_storage().data_ptr() in self._blocks

    @contextmanager
    def in_order(self) -> Iterator[None]:
        """Puts the work within after the current stream's work so far, and before its next."""
        try:
            if self._stream is None:
                yield
                return
            with torch.cuda.device(self.place):
                if torch.cuda.is_current_stream_capturing():
                    raise RuntimeError(
                        "a CUDA graph cannot hold cubestep's step: capture the forward and "
                        "backward passes, and step outside the graph"
                    )
                current = torch.cuda.current_stream()
                if current == self._stream:
                    yield
                    return
                self._stream.wait_stream(current)
                try:
                    with torch.cuda.stream(self._stream):
                        yield
                finally:
                    current.wait_stream(self._stream)
        except MemoryError as error:
            is_of_gpu = self._stream is not None and "out of device memory" in str(error)
            if is_of_gpu:
                # Trainers know this kind, and the words of PyTorch's allocator within it.
                raise torch.OutOfMemoryError(str(error)) from error
            raise
        finally:
            self.free()
