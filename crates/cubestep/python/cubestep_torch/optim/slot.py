"""One parameter in a native optimizer, and its state in PyTorch's terms."""

import warnings
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import format
from ..arrays import shape_of
from ..rules import StateDict
from . import native
from .choices import AVERAGE_STEPS
from .device import Device
from .layout import Layout, is_distributed, local
from .watched import Entries, Loaded, Watch

_COUNTS = (format.STEP, AVERAGE_STEPS)
#: The arrays that start afresh from the weights, if a state lacks them.
_COPIES = (format.MASTER, format.AVERAGE)
_MOMENTUM = "momentum_buffer"


@dataclass
class Array:
    name: str
    length: int
    is_of_elements: bool
    fits_bf16: bool
    #: The numbers that a step works on, unless they are coded or on the host.
    view: torch.Tensor | None
    #: The views that state dicts have.
    exports: list[weakref.ref[torch.Tensor]] = field(default_factory=list)

    def exported(self, view: torch.Tensor) -> torch.Tensor:
        own = view.detach()
        self.exports = [*(old for old in self.exports if old() is not None), weakref.ref(own)]
        return own

    def spare_exports(self) -> None:
        """Give state dicts a copy before the array is replaced, which in PyTorch spares them."""
        for export in self.exports:
            if (own := export()) is not None:
                own.data = own.clone()
        self.exports = []


class Slot:
    def __init__(
        self, parameter: torch.Tensor, label: str, rule: str, layout: Layout, choices: StateDict
    ) -> None:
        self.parameter = parameter
        #: What errors call the parameter.
        self.label = label
        self.rule = rule
        self.layout = layout
        self.choices = choices
        self.has_average = "average" in choices
        #: The parameter's number in its native optimizer.
        self.index = -1
        self.arrays: list[Array] = []
        #: What `optimizer.state` has for the parameter, while the program leaves that alone.
        self.entries: Entries | None = None
        self._shown: StateDict = {}
        #: The tensors among those, and their addresses, which an assignment to `data` changes.
        self.watched: list[torch.Tensor] = []
        self._addresses: list[int] = []

    def open(self, optimizer: native.Optimizer, device: Device, index: int) -> set[int]:
        """Find the arrays, once the parameter has been added. Returns the blocks of their views."""
        self.optimizer = optimizer
        self.index = index
        blocks = set()
        for name, length, is_of_elements, fits_bf16, place in optimizer.arrays(index):
            array = Array(name, length, is_of_elements, fits_bf16, None)
            if place is not None:
                blocks.add(place[0])
                array.view = self._shaped(array, device.view(place, length))
            self.arrays.append(array)
        return blocks

    def _shaped(self, array: Array, flat: torch.Tensor) -> torch.Tensor:
        if array.is_of_elements:
            return self.layout.shaped(flat)
        if array.name in _COUNTS:
            return flat.view(())
        shape = shape_of(array.name, torch.empty(self.layout.shape, device="meta"))
        # PyTorch has no shape for an array of cubestep's own, such as NorMuon's.
        return flat.view(shape) if torch.Size(shape).numel() == array.length else flat

    def _as_entry(self, array: Array, numbers: torch.Tensor) -> torch.Tensor:
        return self.layout.distributed(numbers, self.parameter) if array.is_of_elements else numbers

    def is_unchanged(self, entries: Mapping[str, Any] | None) -> bool:
        return (
            entries is not None
            and entries is self.entries
            and all(entries.get(name) is shown for name, shown in self._shown.items())
            and [own.data_ptr() for own in self.watched] == self._addresses
            and not any(name in entries for name in self.entries.hidden)
        )

    def hidden_by(self, entries: Mapping[str, Any]) -> list[str]:
        """The arrays that go on though `entries` lacks them, since the program never saw them."""
        starts_anew = isinstance(entries, Loaded) or self._is_fresh(entries)
        return [] if self.entries is None or starts_anew else self.entries.hidden

    def check(self, entries: Mapping[str, Any]) -> None:
        """Refuse a state that is not whole, or that is another parameter's."""
        if self._is_fresh(entries):
            return
        hidden = self.hidden_by(entries)
        for array in self.arrays:
            value = entries.get(array.name)
            if value is None:
                # PyTorch's SGD and RMSprop may get their momentum later.
                may_lack = array.name in (*_COUNTS, *_COPIES, _MOMENTUM, *hidden)
                if not may_lack:
                    raise ValueError(f"the state of {self.label} has no {array.name}")
            elif array.name not in _COUNTS:
                self._check_array(array, value)

    def _check_array(self, array: Array, value: Any) -> None:
        what = f"{array.name} of {self.label}"
        if not isinstance(value, torch.Tensor):
            value = torch.tensor(value)
        if not value.is_floating_point() or value.layout != torch.strided:
            raise ValueError(f"{what} is {value.dtype} and {value.layout}, not dense floats")
        if is_distributed(value) and tuple(value.placements) != self.layout.placements:
            raise ValueError(f"{what} is placed as {value.placements}, unlike its parameter")
        shape = tuple(local(value).shape)
        if array.is_of_elements and shape != self.layout.shape:
            raise ValueError(f"{what} has the shape {list(shape)}, not {list(self.layout.shape)}")
        if array.length not in (0, torch.Size(shape).numel()):
            raise ValueError(f"{what} has the shape {list(shape)}, not {array.length} numbers")

    def _is_fresh(self, entries: Mapping[str, Any]) -> bool:
        return all(entries.get(array.name) is None for array in self.arrays)

    def without_aliases(self, entries: Mapping[str, Any], device: Device) -> Mapping[str, Any]:
        """`entries`, with a copy of each that lies elsewhere in memory that a load may write."""
        copies = {}
        for array in self.arrays:
            value = entries.get(array.name)
            is_ours = isinstance(value, torch.Tensor) and device.holds(local(value))
            if is_ours and not self._is_view_of(array, local(value)):
                copies[array.name] = local(value).clone()
        if isinstance(entries, Entries | Loaded):
            entries.update(copies)
            return entries
        return {**entries, **copies}

    @staticmethod
    def _is_view_of(array: Array, tensor: torch.Tensor) -> bool:
        view = array.view
        return view is not None and view.device == tensor.device and view.is_set_to(tensor)

    def take(self, entries: Mapping[str, Any], watch: Watch, *, is_new: bool) -> Entries:
        """Make `entries` the state, and return what stands for that from now on."""
        kept = self.hidden_by(entries)
        loaded: dict[str, torch.Tensor | None] = {}
        for array in self.arrays:
            value = entries.get(array.name)
            if array.name in _COUNTS and array.view is not None:
                if not (is_new and self._is_fresh(entries)):
                    array.view.copy_(torch.as_tensor(self._count(array.name, entries)).view(()))
            elif value is None or array.length == 0:
                if not (is_new or array.name in kept):
                    array.spare_exports()
                    loaded[array.name] = None
            elif array.view is None:
                numbers = local(value).to("cpu", torch.float32)
                loaded[array.name] = self.layout.arranged(numbers)
            elif not self._is_view_of(array, numbers := local(torch.as_tensor(value))):
                array.spare_exports()
                array.view.copy_(numbers.reshape(array.view.shape))
        if loaded:
            places = [
                (name, None, 0) if own is None else (name, own.data_ptr(), own.numel())
                for name, own in loaded.items()
            ]
            self.optimizer.load(self.index, places)

        if format.AVERAGE in entries and not self.has_average:
            warnings.warn("the state's average is dropped: pass `average` to keep it", stacklevel=2)
        ours = {*_COUNTS, *_COPIES, *(array.name for array in self.arrays)}
        others = {key: value for key, value in entries.items() if key not in ours}
        hidden = [array.name for array in self.arrays if array.view is None]
        self._show()
        self.entries = Entries(watch, self._shown | others, hidden)
        return self.entries

    def _show(self) -> None:
        """Make the views that the program gets. The arrays' own views stay out of its reach."""
        views = [(own, own.view.detach()) for own in self.arrays if own.view is not None]
        self._shown = {array.name: self._as_entry(array, view) for array, view in views}
        self.watched = [own for own in self._shown.values() if not is_distributed(own)]
        self._addresses = [own.data_ptr() for own in self.watched]

    def _count(self, name: str, entries: Mapping[str, Any]) -> Any:
        hidden = self.hidden_by(entries)
        if name == AVERAGE_STEPS:
            return entries.get(name, 0) if format.AVERAGE in (*entries, *hidden) else 0
        # PyTorch's SGD counts no steps, and starts its momentum in the first step that finds none.
        needs_momentum = any(array.name == _MOMENTUM for array in self.arrays)
        has_momentum = entries.get(_MOMENTUM) is not None or _MOMENTUM in hidden
        if self.rule == "sgd" and needs_momentum and not has_momentum:
            return 0
        return entries.get(name, 0 if self._is_fresh(entries) else 1)

    def exported(self, shown: Mapping[str, Any]) -> StateDict:
        """The state as PyTorch has it, with each array that is hidden. It waits for the device."""
        entries = dict(shown)
        hidden = self.hidden_by(shown)
        for array in self.arrays:
            value = entries.get(array.name)
            if isinstance(value, torch.Tensor) and not is_distributed(value):
                if self._is_view_of(array, value):
                    entries[array.name] = array.exported(value)
            elif array.name in hidden and array.name not in entries:
                numbers = torch.empty(array.length, dtype=torch.float32, device="cpu")
                self.optimizer.read(self.index, array.name, numbers.data_ptr(), array.length)
                numbers = numbers.bfloat16() if array.fits_bf16 else numbers
                entries[array.name] = self._as_entry(array, self.layout.shaped(numbers))
        for name in entries.keys() & _COUNTS:
            entries[name] = torch.as_tensor(entries[name]).to("cpu", torch.float32)
        if self.rule == "sgd" and entries.get(format.STEP) == 0:
            entries.pop(_MOMENTUM, None)
        # The count seeds the noise of rounding. If nothing rounds, the state is just PyTorch's.
        is_exact = self.layout.dtype == torch.float32 and not self.choices
        if self.rule in ("sgd", "muon") and is_exact:
            entries.pop(format.STEP, None)
        return entries
