"""Steps within the backward pass, so that few gradients are held at a time."""

import threading
import weakref
from collections.abc import Iterable
from typing import Protocol

import torch
from torch.utils.weak import WeakIdKeyDictionary

#: Gradients gather until they have this many bytes, since each piece of a step costs the host time.
_PIECE_BYTES = 64 << 20
#: The hook of each parameter. A new optimizer takes it from an old one that is not collected yet.
_HOOKS = WeakIdKeyDictionary()


class Owner(Protocol):
    """What the steps need of their optimizer."""

    def step_within_backward(self, parameters: list[torch.Tensor]) -> None: ...
    def present_settings(self) -> object: ...


def refusal(need: str) -> RuntimeError:
    return RuntimeError(f"step_in_backward cannot be used with {need}")


def unwatch(parameters: Iterable[torch.Tensor]) -> None:
    """Stop any older optimizer from stepping `parameters` within the backward pass."""
    for parameter in parameters:
        if parameter in _HOOKS:
            _HOOKS.pop(parameter).remove()


class BackwardSteps:
    """The last gradients always wait for `optimizer.step()`, which sees if they were changed."""

    def __init__(self, owner: Owner) -> None:
        self._owner = weakref.ref(owner)
        #: The settings with which the present backward pass began.
        self._settings: object = None
        # Autograd has a thread for each GPU.
        self._lock = threading.RLock()
        #: The ids of the parameters that have had a gradient since the last `optimizer.step()`.
        self.seen: set[int] = set()
        #: The parameters whose gradients wait, each with the version of its gradient.
        self._waiting: list[tuple[torch.Tensor, int]] = []
        self._bytes = 0

    def watch(self, parameters: Iterable[torch.Tensor]) -> None:
        take = weakref.WeakMethod(self._take)

        def hook(parameter: torch.Tensor) -> None:
            if method := take():
                method(parameter)

        for parameter in parameters:
            if parameter.requires_grad:
                _HOOKS[parameter] = parameter.register_post_accumulate_grad_hook(hook)

    def _take(self, parameter: torch.Tensor) -> None:
        ranks = torch.distributed
        if ranks.is_available() and ranks.is_initialized() and ranks.get_world_size() > 1:
            raise refusal("several ranks, whose gradients are not yet averaged at that time")
        owner = self._owner()
        if owner is None:
            return
        with self._lock:
            if not self.seen:
                self._settings = owner.present_settings()
            if id(parameter) in self.seen:
                raise refusal(
                    "a second gradient for one step, as from accumulation or reentrant "
                    "checkpoints: call optimizer.step() after each backward pass"
                )
            if self._bytes >= _PIECE_BYTES:
                parameters = [own for own, _ in self._waiting]
                self._waiting.clear()
                self._bytes = 0
                owner.step_within_backward(parameters)
                for own in parameters:
                    own.grad = None
            self.seen.add(id(parameter))
            self._waiting.append((parameter, parameter.grad._version))
            self._bytes += parameter.grad.numel() * parameter.grad.element_size()

    def end(self, settings: object) -> set[int]:
        """End the backward pass, and return the ids of the parameters that it has stepped."""
        with self._lock:
            waiting, self._waiting = self._waiting, []
            stepped = self.seen - {id(own) for own, _ in waiting}
            self.seen = set()
            self._bytes = 0
        if any(own.grad is None or own.grad._version != version for own, version in waiting):
            raise refusal(
                "clipping, unscaling or any other change to the gradients after the backward "
                "pass, which has used and freed most of them"
            )
        if waiting and settings != self._settings:
            raise refusal(
                "a rate or other setting that changes between the backward pass and "
                "optimizer.step(): change it before the backward pass"
            )
        return stepped
