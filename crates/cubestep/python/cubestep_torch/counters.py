"""Advances the counters that a run saved beside its optimizer, and names those that it cannot."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import schedulers
from .errors import listed, warn
from .items import Item, items_in, words_of
from .rules import StateDict

#: A counter of such a name counts the optimizer's steps, if it also has their number.
_STEP_NAMES = {"step", "steps", "global_step", "global_steps", "train_step", "completed_steps"}
_STEP_NAMES |= {"iter", "iters", "iter_num", "iteration", "iterations", "num_updates"}

_COUNTER_WORDS = {"step", "steps", "it", "itr", "iter", "iters", "iteration", "iterations"}
_COUNTER_WORDS |= {"epoch", "epochs", "update", "updates", "batch", "batches", "cycle"}
_COUNTER_WORDS |= {"count", "counter", "seen", "tokens", "samples", "examples"}
#: A name with one of these words is that of a setting or a record, as `batch_size` is.
_OTHER_WORDS = {"size", "max", "min", "per", "every", "interval", "warmup", "best", "loss"}
_SETTINGS_WORDS = {"args", "config", "cfg", "hparams", "hyper", "hyperparameters", "settings"}
#: The settings of PyTorch's schedulers that are named as counters are.
_SCHEDULER_SETTINGS = {"total_steps", "total_iters", "anneal_epochs", "step_ratio"}
#: `ReduceLROnPlateau` counts these from its metric's last change, so no step gives their values.
_PLATEAU_COUNTS = {"cooldown_counter", "num_bad_epochs"}

#: The new rates of the optimizer that a scheduler drives, or `None` if it is not converted.
RatesOf = Callable[[StateDict], Sequence[Any] | None]


@dataclass(frozen=True)
class Count:
    #: The steps that changed the weights.
    taken: int
    #: The steps of the training loop, which include the skipped ones.
    loop: int


@dataclass(frozen=True)
class Progress:
    #: The counts of PyTorch's files and of the checkpoint. SGD and Muon may leave them unknown.
    old: Count | None
    new: Count | None
    has_moved: bool

    def followed_by(self, value: float) -> int | None:
        """The new value of a counter, if its old `value` shows it to count the steps."""
        # Before the first step, a counter of epochs is 0 too.
        if self.old is None or self.new is None or value == 0:
            return None
        if value == self.old.loop:
            return self.new.loop
        return self.new.taken if value == self.old.taken else None


def _is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.is_complex()
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_counter(item: Item) -> bool:
    # A whole scheduler may have been pickled.
    if schedulers.is_scheduler(item.value) or hasattr(item.value, "last_epoch"):
        return True
    if schedulers.is_scheduler(item.holder) and item.key in (
        schedulers.MOVED_KEYS | _SCHEDULER_SETTINGS | _PLATEAU_COUNTS
    ):
        return False
    words = words_of(item.key)
    is_named = not words.isdisjoint(_COUNTER_WORDS) and words.isdisjoint(_OTHER_WORDS)
    return is_named and _is_number(item.value)


class Counters:
    """The numbers and the schedulers in `saved`, apart from those inside the parts in `taken`."""

    def __init__(self, saved: dict[Any, Any], taken: Collection[object], rates_of: RatesOf) -> None:
        skipped = set(map(id, taken))

        def enters(item: Item) -> bool:
            is_inside_scheduler = schedulers.is_scheduler(item.holder)
            is_settings = not words_of(item.key).isdisjoint(_SETTINGS_WORDS)
            return not (id(item.value) in skipped or is_inside_scheduler or is_settings)

        self.rates_of = rates_of
        self.items = {item.path: item for item in items_in(saved, enters)}
        #: The paths of the counters that still have their old values.
        self.stale = [path for path, item in self.items.items() if _is_counter(item)]

    def set(self, path: str, value: int) -> bool:
        """Set a number, or move a scheduler. It returns whether that was possible."""
        item = self.items[path]
        old = item.value
        if schedulers.is_scheduler(old):
            rates = self.rates_of(old)
            if rates is None:
                return False
            schedulers.move(old, value, rates)
        elif isinstance(old, torch.Tensor) and _is_number(old):
            item.holder[item.key] = torch.full_like(old, value)
        elif _is_number(old):
            item.holder[item.key] = type(old)(value)
        else:
            return False
        if path in self.stale:
            self.stale.remove(path)
        return True

    def set_stated(self, stated: Mapping[str, int]) -> None:
        for given, value in stated.items():
            owner = given.removesuffix(".last_epoch")
            is_scheduler = owner in self.items and schedulers.is_scheduler(self.items[owner].value)
            path = owner if is_scheduler else given
            if path not in self.items or not self.set(path, value):
                raise ValueError(
                    f"--set {given} names neither a number nor a scheduler of the converted "
                    f"optimizer. The counters that are left are {listed(self.stale)}"
                )

    def follow(self, progress: Progress, apart_from: str | None = None) -> None:
        """Advance each counter that has kept step with the optimizer."""
        for path in [path for path in self.stale if path != apart_from]:
            item = self.items[path]
            value = None
            if schedulers.is_scheduler(item.value):
                if schedulers.can_move(item.value):
                    value = progress.followed_by(schedulers.position_of(item.value))
            elif item.key in _STEP_NAMES and _is_number(item.value):
                value = progress.followed_by(float(item.value))
            if value is not None:
                self.set(path, value)

    def name_the_rest(self, progress: Progress) -> None:
        if not (self.stale and progress.has_moved):
            return
        names = [
            f"{path}.last_epoch" if schedulers.is_scheduler(self.items[path].value) else path
            for path in self.stale
        ]
        warn(
            f"{names} look like counters, and keep their old values, since the optimizer's steps "
            "do not give their new ones: pass --set NAME=NUMBER for each that your loop reads"
        )
