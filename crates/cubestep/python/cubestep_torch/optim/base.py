"""What all of cubestep's optimizers add to `torch.optim.Optimizer`."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ..rules import StateDict
from . import choices
from .backward import BackwardSteps, refusal, unwatch
from .binding import Binding, plain
from .engine import Engine, Loan
from .slot import Slot
from .watched import Loaded


@dataclass(frozen=True)
class Summary:
    #: The norm of the last step's gradients before clipping, if there is a `max_grad_norm`.
    norm: float | None
    #: Whether that step was skipped, since its gradients were not finite.
    skipped: bool
    #: The bytes that the optimizer holds beside the parameters, and apart on the host.
    device_bytes: int
    host_bytes: int


class Optimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """The base of cubestep's optimizers. `Options` lists the keyword arguments that they add."""

    #: `GradScaler` then hands over its scale and its verdict as tensors, and does not wait.
    _step_supports_amp_scaling = True
    state: Any
    param_groups: list[StateDict]

    def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        self._start({key: kwargs.pop(key) for key in choices.OPTIONS & kwargs.keys()})
        super().__init__(params, *args, **kwargs)

    def _start(self, options: StateDict) -> None:
        #: The keyword arguments that are cubestep's own.
        self.options = options
        self._binding = Binding()
        self._backward = None
        self._is_averaged = False
        if options.get("step_in_backward"):
            self._backward = BackwardSteps(self)
        self.max_grad_norm = options.get("max_grad_norm")

    @property
    def max_grad_norm(self) -> float | None:
        """The norm that all gradients together are clipped to. You may set it between steps."""
        return self.options.get("max_grad_norm")

    @max_grad_norm.setter
    def max_grad_norm(self, max_norm: float | None) -> None:
        if max_norm is not None and not max_norm >= 0:
            raise ValueError(f"max_grad_norm is {max_norm}, but must be at least 0")
        if max_norm is not None and self._backward is not None:
            raise refusal("max_grad_norm, which needs all gradients at once")
        self.options["max_grad_norm"] = max_norm

    def setting_names(self, group: StateDict) -> Collection[str]:
        """The keys of a group that `rule_of` reads."""
        raise NotImplementedError

    def rule_of(self, index: int, dtype: torch.dtype) -> tuple[str, StateDict]:
        """cubestep's name and settings for the rule of a group's parameters of one type."""
        raise NotImplementedError

    def add_param_group(self, param_group: StateDict) -> None:
        if isinstance(param_group, dict):
            choices.check(choices.of_group(self.options, param_group))
            # With `fused`, PyTorch's constructor goes on to an error of its own.
            is_default = self.defaults.get("differentiable") and not self.defaults.get("fused")
            if param_group.get("differentiable", is_default):
                raise ValueError("cubestep's step is not differentiable")
            if misplaced := param_group.keys() & (choices.OPTIONS - choices.CHOICES):
                raise ValueError(
                    f"{min(misplaced)} is for the whole optimizer, and not for a group"
                )
        super().add_param_group(param_group)
        unwatch(self.param_groups[-1]["params"])
        if self._backward is not None:
            self._backward.watch(self.param_groups[-1]["params"])

    @torch.compiler.disable  # type: ignore[misc]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take a step on the parameters' gradients. On a GPU it does not wait."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            if self._backward is None:
                self._step_on(None, lambda engine: engine.slots)
                return loss
            stepped = self._backward.end(self.present_settings())
            if hasattr(self, "found_inf"):
                raise refusal("a GradScaler, whose verdict needs all gradients at once")
            self._step_on(
                None,
                lambda engine: [own for own in engine.slots if id(own.parameter) not in stepped],
            )
            self.zero_grad()
            return loss
        finally:
            for engine in self._binding.engines.values():
                engine.is_within_step = False

    def present_settings(self) -> object:
        """A copy of each group's settings, to compare with a later copy."""
        return [
            [plain(group.get(name)) for name in self.setting_names(group)]
            for group in self.param_groups
        ]

    def step_within_backward(self, parameters: list[torch.Tensor]) -> None:
        def slots_of(engine: Engine) -> list[Slot]:
            found = (self._binding.slots[id(own)] for own in parameters)
            return [slot for own, slot in found if own is engine]

        self._step_on(parameters, slots_of)

    def _step_on(
        self, among: list[torch.Tensor] | None, slots_of: Callable[[Engine], list[Slot]]
    ) -> None:
        self._check_not_averaged()

        def loans() -> dict[Engine, Loan]:
            self._binding.follow(self, among)
            engines = self._binding.engines.values()
            return {engine: engine.loan(slots_of(engine)) for engine in engines}

        with torch.no_grad():
            self._binding.renewing(self, lambda: self._take(loans()))

    def _take(self, loans: dict[Engine, Loan]) -> None:
        """One step on all devices and shards, with one norm and one verdict."""
        # `GradScaler` sets both. After `unscale_`, the scale is None.
        loss_scale = getattr(self, "grad_scale", None)
        found_inf = getattr(self, "found_inf", None)
        clips = self.max_grad_norm is not None
        if clips and any(engine.has_flat_shards for engine in loans):
            raise ValueError(
                "max_grad_norm cannot see the other ranks' shards under FSDP1: call the "
                "model's clip_grad_norm_, or use FSDP2"
            )
        with ExitStack() as stack:
            for engine, loan in loans.items():
                stack.enter_context(engine.device.in_order())
                engine.steer(self.max_grad_norm, loss_scale, has_verdict=found_inf is not None)
                engine.lend(loan)
            is_alone = len(loans) == 1 and not any(engine.process_groups for engine in loans)
            measurements = None
            if clips and (found_inf is not None or not is_alone):
                parts = [engine.measure() for engine in loans]
                measurements = torch.cat([own.to(parts[0].device) for own in parts])
            for engine, loan in loans.items():
                own = measurements
                if engine.can_skip and not clips:
                    own = torch.zeros(4, dtype=torch.float32, device=engine.device.place)
                if own is not None and found_inf is not None:
                    own = own.masked_fill(torch.as_tensor(found_inf).to(own.device) != 0, math.nan)
                engine.step(loan, own)
                engine.is_within_step = True

    def summary(self) -> Summary:
        """Wait for the device, and tell of the last step and of the memory."""
        norm, skipped, device_bytes, host_bytes = None, False, 0, 0
        for engine in self._binding.engines.values():
            with engine.device.in_order():
                norm, skipped, _ = engine.native.summary()
            on_device, on_host = engine.native.footprint()
            device_bytes += on_device
            host_bytes += on_host
        return Summary(
            None if self.max_grad_norm is None else norm, skipped, device_bytes, host_bytes
        )

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Within this, each parameter holds its `average`, if it has one. None loses a bit."""
        self._check_not_averaged()

        def averaged() -> list[tuple[Engine, Slot, torch.Tensor]]:
            self._binding.follow(self)
            slots = self._binding.slots.values()
            return [(own, slot, own.weights_of(slot)) for own, slot in slots if slot.has_average]

        if not any("average" in choices.of_group(self.options, own) for own in self.param_groups):
            raise ValueError("no parameter has an average: pass `average` to the optimizer")
        trained = []
        self._is_averaged = True
        try:
            with torch.no_grad():
                for engine, slot, weights in self._binding.renewing(self, averaged):
                    trained.append((weights, weights.clone()))
                    average = slot.layout.arranged(weights.clone())
                    with engine.device.in_order():
                        engine.native.write_average(slot.index, average.data_ptr())
                    weights.copy_(average)
            yield
        finally:
            self._is_averaged = False
            with torch.no_grad():
                for weights, own in trained:
                    weights.copy_(own)

    def _check_not_averaged(self) -> None:
        if self._is_averaged:
            raise RuntimeError("the parameters hold their averages: leave averaged_weights() first")

    def _parameters(self) -> list[torch.Tensor]:
        return [own for group in self.param_groups for own in group["params"]]

    def state_dict(self) -> StateDict:
        """PyTorch's state dict, which its own optimizer can load. It waits for the device."""

        def export(_: Any, state_dict: StateDict) -> None:
            numbers = [own for group in state_dict["param_groups"] for own in group["params"]]
            parameters = dict(zip(numbers, self._parameters(), strict=True))
            with torch.no_grad():
                state = {
                    number: self._binding.exported(parameters.get(number), entries)
                    for number, entries in state_dict["state"].items()
                }
            state_dict["state"] = {number: own for number, own in state.items() if own != {}}

        # As the first hook, so that the program's hooks see PyTorch's form.
        with self.register_state_dict_post_hook(export, prepend=True):
            state_dict: StateDict = super().state_dict()
        return state_dict

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load this optimizer's state dict, or PyTorch's. The precision stays the program's."""
        self._check_not_averaged()
        before = (self.state, self.param_groups)
        saved: StateDict = {}

        def set_aside(_: Any, state_dict: StateDict) -> StateDict:
            # PyTorch would round the state to the parameters' type, and copy it to their device.
            saved.update(state_dict)
            return state_dict | {"state": {}}

        def take_over(_: Any) -> None:
            numbers = [own for group in saved["param_groups"] for own in group["params"]]
            parameters = dict(zip(numbers, self._parameters(), strict=True))
            for number, entries in saved["state"].items():
                is_ours = number in parameters
                self.state[parameters.get(number, number)] = Loaded(entries) if is_ours else entries
            for group, old in zip(self.param_groups, before[1], strict=True):
                for key in choices.CHOICES:
                    group.pop(key, None)
                group.update({key: old[key] for key in choices.CHOICES & old.keys()})
            try:
                with torch.no_grad():
                    self._binding.renewing(self, lambda: self._binding.follow(self))
            except BaseException:
                self._binding.release(before[0])
                self.state, self.param_groups = before
                raise

        with (
            self.register_load_state_dict_pre_hook(set_aside),
            self.register_load_state_dict_post_hook(take_over, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> StateDict:
        self._check_not_averaged()
        with torch.no_grad():
            state = {key: self._binding.exported(key, own) for key, own in self.state.items()}
        whole: StateDict = super().__getstate__()
        return whole | {"state": defaultdict(dict, state), "options": dict(self.options)}

    def __setstate__(self, state: StateDict) -> None:
        # `load_state_dict` calls this too, with no options.
        if "options" in state:
            self._start(state["options"])
        super().__setstate__(state)
        if "options" in state and self._backward is not None:
            unwatch(self._parameters())
            self._backward.watch(self._parameters())
