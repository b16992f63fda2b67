"""A native optimizer: the parameters on one device that are spread over the ranks alike."""

import json
import math
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..rules import StateDict
from . import choices, layout, native
from .device import Device
from .layout import TYPE_NAMES, Layout, local
from .slot import Slot


class Outdated(Exception):
    """The parameters or the settings no longer fit, so the native optimizers must be made anew."""


@dataclass
class NativeGroup:
    """The parameters of one type in one of PyTorch's groups."""

    name: str
    rule: str
    settings: StateDict
    is_elementwise: bool
    takes_bf16: bool


@dataclass
class Loan:
    """The memory that one step works on."""

    tensors: list[int] = field(default_factory=list)
    weights: list[int] = field(default_factory=list)
    grads: list[int | None] = field(default_factory=list)
    grad_types: dict[int, str] = field(default_factory=dict)
    #: The tensors that the step changes.
    written: list[torch.Tensor] = field(default_factory=list)
    #: The copies that must outlast the step, and the parameters that take theirs back.
    copies: list[torch.Tensor] = field(default_factory=list)
    staged: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)


def _facts(tensor: torch.Tensor) -> tuple[Any, ...]:
    """What a step must know of a plain tensor, as far as that is quick to ask."""
    return tensor.dtype, tensor.shape, tensor.get_device(), tensor.is_contiguous()


def _close(optimizer: native.Optimizer, device: Device) -> None:
    optimizer.close()
    device.free()


class Engine:
    def __init__(self, place: torch.device, process_groups: list[Any], options: StateDict) -> None:
        self.device = Device.of(place)
        #: The groups of ranks whose shards, together, are these parameters.
        self.process_groups = process_groups
        with self.device.in_order():
            self.native = native.Optimizer(self.device.native, json.dumps(options))
            self._loss_scale = self.device.view(self.native.loss_scale(), 1)
        self.close = weakref.finalize(self, _close, self.native, self.device)
        self.close.atexit = False  # type: ignore[misc]
        #: Whether a parameter is a piece of FSDP1's flat parameter.
        self.has_flat_shards = False
        self.groups: dict[tuple[int, torch.dtype], NativeGroup] = {}
        self.slots: list[Slot] = []
        #: For each slot, the facts of a parameter and of a gradient that need no further look.
        self._usual: list[tuple[Any, ...] | None] = []
        #: The slots' parameters, and the facts of them all, unless one is not plain.
        self._parameters: list[torch.Tensor] = []
        self._all_usual: bytes | None = b""
        self._elementwise: list[bool] = []
        self._blocks: set[int] = set()
        #: What the native optimizer was last lent. The allocator often repeats its addresses.
        self._lent: object = None
        self._max_grad_norm: float | None = None
        self._is_scaled = False
        #: Whether the present training step has had a first piece.
        self.is_within_step = False

    def group(self, key: tuple[int, torch.dtype], rule: str, settings: StateDict) -> NativeGroup:
        """The native group for `key`, which is made if need be."""
        if key not in self.groups:
            name = f"{key[0]}, {TYPE_NAMES[key[1]]}"
            needs_whole, takes_bf16 = self.native.add_group(name, json.dumps({rule: settings}))
            self.groups[key] = NativeGroup(name, rule, settings, not needs_whole, takes_bf16)
        return self.groups[key]

    def change(self, group: NativeGroup, rule: str, settings: StateDict) -> None:
        try:
            if rule == group.rule and settings | {"lr": 0} == group.settings | {"lr": 0}:
                self.native.set_lr(group.name, settings["lr"])
            else:
                self.native.set_group(group.name, json.dumps({rule: settings}))
        except ValueError as error:
            # Other state may be needed. If the settings are wrong, a new optimizer says so.
            raise Outdated from error
        group.settings = settings

    def add(self, new: list[tuple[Slot, str, NativeGroup]]) -> None:
        """Add each slot to its group, under a name that seeds its noise."""
        tensors = [
            {
                "name": name,
                "group": group.name,
                "dtype": TYPE_NAMES[slot.layout.dtype],
                "shape": slot.layout.shape,
                "choices": choices.for_native(slot.choices),
            }
            for slot, name, group in new
        ]
        self._lent = None
        self.native.add(json.dumps(tensors))
        for slot, _, group in new:
            self._blocks |= slot.open(self.native, self.device, len(self.slots))
            self.slots.append(slot)
            self.has_flat_shards |= layout.is_flat_shard(slot.parameter)
            self._elementwise.append(group.is_elementwise)
            is_plain = slot.layout.mesh is None and slot.parameter.is_contiguous()
            self._usual.append(_facts(slot.parameter) if is_plain else None)
            self._parameters.append(slot.parameter)
        described = native.describe(torch.Tensor, [slot.parameter for slot, _, _ in new])
        if described is None or self._all_usual is None or None in self._usual[-len(new) :]:
            self._all_usual = None
        else:
            self._all_usual += described[0]

    def _usual_loan(self) -> Loan | None:
        """The loan of all slots, if each has a gradient and none needs care."""
        if self._all_usual is None:
            return None
        parameters = self._parameters
        grads = native.describe(torch.Tensor, [own.grad for own in parameters])
        weights = grads and native.describe(torch.Tensor, parameters)
        if grads is None or weights is None or not grads[0] == weights[0] == self._all_usual:
            return None
        tensors = list(range(len(parameters)))
        return Loan(tensors, weights[1], [*grads[1]], written=parameters)

    def loan(self, slots: Iterable[Slot]) -> Loan:
        """The memory of `slots`. Those with no gradient are lent only if they have an average."""
        if self.device.has_moved(self._blocks):
            raise Outdated
        if slots is self.slots and (usual := self._usual_loan()):
            return usual
        loan = Loan()
        for slot in slots:
            parameter = slot.parameter
            grad = parameter.grad
            if grad is None:
                if slot.has_average:
                    self._lend_with_care(loan, slot, None)
                continue
            try:
                is_usual = _facts(parameter) == self._usual[slot.index] == _facts(grad)
            except RuntimeError:
                # A sparse tensor has no such facts.
                is_usual = False
            if is_usual:
                loan.tensors.append(slot.index)
                loan.weights.append(parameter.data_ptr())
                loan.grads.append(grad.data_ptr())
                loan.written.append(parameter)
            else:
                self._lend_with_care(loan, slot, grad)
        return loan

    def weights_of(self, slot: Slot) -> torch.Tensor:
        """This rank's weights, once they are known to fit their state."""
        layout.check(slot.label, slot.parameter)
        if Layout.of(slot.parameter, is_elementwise=self._elementwise[slot.index]) != slot.layout:
            raise Outdated
        return local(slot.parameter)

    def _lend_with_care(self, loan: Loan, slot: Slot, grad: torch.Tensor | None) -> None:
        own = self.weights_of(slot)
        weights = slot.layout.arranged(own)
        loan.tensors.append(slot.index)
        loan.weights.append(weights.data_ptr())
        loan.copies.append(weights)
        if grad is None:
            loan.grads.append(None)
            return
        what = f"the gradient of {slot.label}"
        layout.check(what, grad)
        if tuple(getattr(grad, "placements", ())) != slot.layout.placements:
            raise ValueError(f"{what} is not spread over the ranks as its parameter is")
        grad = local(grad)
        if (grad.shape, grad.device) != (own.shape, own.device):
            raise ValueError(
                f"{what} is {list(grad.shape)} on {grad.device}, and the parameter is "
                f"{list(own.shape)} on {own.device}"
            )
        grad = slot.layout.arranged(grad)
        loan.grads.append(grad.data_ptr())
        loan.copies.append(grad)
        loan.grad_types[slot.index] = TYPE_NAMES[grad.dtype]
        loan.written += [slot.parameter, own]
        if weights is not own:
            loan.staged.append((own, weights))

    def steer(
        self, max_grad_norm: float | None, loss_scale: torch.Tensor | None, *, has_verdict: bool
    ) -> None:
        """Set what decides the next step. Once a step could be skipped, all later steps can."""
        wanted = math.inf if max_grad_norm is None else float(max_grad_norm)
        is_needed = max_grad_norm is not None or self.can_skip or has_verdict
        if is_needed and wanted != self._max_grad_norm:
            self.native.set_max_grad_norm(wanted)
            self._max_grad_norm = wanted
        if loss_scale is not None:
            self._loss_scale.copy_(loss_scale.reshape(1))
        elif self._is_scaled:
            self._loss_scale.fill_(1.0)
        self._is_scaled = loss_scale is not None

    @property
    def can_skip(self) -> bool:
        return self._max_grad_norm is not None

    def lend(self, loan: Loan) -> None:
        lent = (loan.tensors, loan.weights, loan.grads, loan.grad_types)
        if lent != self._lent:
            self._lent = None
            self.native.lend(*lent)
            self._lent = lent

    def measure(self) -> torch.Tensor:
        """Four numbers for each shard of the gradients, from which a step finds their norm."""
        lanes = torch.empty(4, dtype=torch.float32, device=self.device.place)
        self.native.measure(lanes.data_ptr())
        for group in self.process_groups:
            gathered = lanes.new_empty(len(lanes) * group.size())
            torch.distributed.all_gather_into_tensor(gathered, lanes, group)
            lanes = gathered
        return lanes

    def step(self, loan: Loan, measurements: torch.Tensor | None) -> None:
        """Take the step that is lent. With no `measurements`, it is decided by its own."""
        if measurements is None:
            self.native.step(self.is_within_step)
        else:
            measurements = measurements.to(self.device.place)
            self.native.apply(measurements.data_ptr(), len(measurements))
        for own, weights in loan.staged:
            own.copy_(weights)
        # Autograd must know that a graph which saved these weights is stale.
        torch.autograd.graph.increment_version(loan.written)


def native_options(options: Mapping[str, Any]) -> StateDict:
    return {key: options[key] for key in ("seed", "host_window") if options.get(key) is not None}
