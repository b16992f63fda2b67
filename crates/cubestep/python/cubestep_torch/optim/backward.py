"""Steps within the backward pass, so that few gradients are held at a time."""

import threading
import weakref
from collections.abc import Iterable
from typing import NamedTuple, Protocol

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


class _WatchedGrad(torch.Tensor):  # type: ignore[misc]
    """A gradient whose version also counts the changes through `data`, which PyTorch's does not."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self.copy_(values)


class _Waiting(NamedTuple):
    """A parameter whose gradient waits, and how the backward pass left that gradient."""

    parameter: torch.Tensor
    grad: torch.Tensor
    version: int
    stream: torch.cuda.Stream | None

    def is_changed(self) -> bool:
        return self.parameter.grad is not self.grad or self.grad._version != self.version


def _step_piece(owner: Owner, piece: list[_Waiting]) -> None:
    """Step, in the order of each stream that has made one of the gradients."""
    streams = {own.stream for own in piece if own.stream is not None}
    pairs = [(own, torch.cuda.current_stream(own.device)) for own in streams]
    pairs = [(own, current) for own, current in pairs if own != current]
    for own, current in pairs:
        current.wait_stream(own)
    owner.step_within_backward([own.parameter for own in piece])
    for own, current in pairs:
        own.wait_stream(current)
    for waiting in piece:
        waiting.parameter.grad = None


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
        self._waiting: list[_Waiting] = []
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
        grad = parameter.grad
        if owner is None or grad is None:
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
                piece, self._waiting = self._waiting, []
                self._bytes = 0
                _step_piece(owner, piece)
            self.seen.add(id(parameter))
            # The step refuses a sparse gradient, and another class has operations of its own.
            if type(grad) is torch.Tensor and grad.layout == torch.strided:
                grad = parameter.grad = grad.as_subclass(_WatchedGrad)
            stream = torch.cuda.current_stream(grad.device) if grad.is_cuda else None
            self._waiting.append(_Waiting(parameter, grad, grad._version, stream))
            self._bytes += grad.numel() * grad.element_size()

    def end(self, settings: object) -> set[int]:
        """End the backward pass, and return the ids of the parameters that it has stepped."""
        with self._lock:
            waiting, self._waiting = self._waiting, []
            stepped = self.seen - {id(own.parameter) for own in waiting}
            self.seen = set()
            self._bytes = 0
        if any(own.is_changed() for own in waiting):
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
