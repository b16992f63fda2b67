"""What is particular to a checkpoint of Lightning's Trainer."""

from collections.abc import Mapping
from typing import Any

from .counters import Counters, Progress
from .file_average import AveragePlace

#: Under the callback `WeightAveraging`, `state_dict` has the average, and this key the weights.
TRAINED_KEY = "current_model_state"


def is_lightnings(saved: Mapping[Any, Any]) -> bool:
    return "pytorch-lightning_version" in saved


def average_in(saved: Mapping[Any, Any]) -> AveragePlace | None:
    if TRAINED_KEY not in saved or "state_dict" not in saved:
        return None
    return AveragePlace("state_dict", saved["state_dict"], saved.get("averaging_state") or None)


def steps_of(saved: Mapping[Any, Any]) -> int | None:
    """The loop's steps. With several optimizers, `global_step` is the sum of their steps."""
    return saved.get("global_step") if len(saved.get("optimizer_states", ())) == 1 else None


def _shift(counts: dict[str, int], by: int) -> None:
    for stage in counts:
        counts[stage] += by


def advance(
    saved: dict[Any, Any], counters: Counters, progress: Progress, stated: Mapping[str, int]
) -> None:
    """Lightning resumes from the counts in `loops`. `global_step` and `epoch` are only copies."""
    fit = saved.get("loops", {}).get("fit_loop", {})
    automatic = fit.get("epoch_loop.automatic_optimization.optim_progress")
    manual = fit.get("epoch_loop.manual_optimization.optim_step_progress")
    if automatic is None or manual is None:
        # The loops of this version are not known, so they are named with the other counters.
        counters.stale += ["loops"] if "loops" in saved else []
        return
    optimizer = automatic["optimizer"]
    is_manual = manual["total"]["completed"] > 0
    stepped = manual if is_manual else optimizer["step"]

    old = saved["global_step"]
    new = stated.get("global_step")
    if new is None and steps_of(saved) is not None and progress.new is not None:
        new = progress.new.loop
    steps = 0 if new is None else new - old
    if new is not None:
        counters.set("global_step", new)
    _shift(stepped["total"], steps)
    if not is_manual:
        _shift(optimizer["zero_grad"]["total"], steps)
    if "_batches_that_stepped" in fit["epoch_loop.state_dict"]:
        fit["epoch_loop.state_dict"]["_batches_that_stepped"] += steps
    # `WeightAveraging` makes no update until the step is past its latest one.
    for path, item in counters.items.items():
        if item.key == "latest_update_step" and new is not None:
            counters.set(path, max(item.value + steps, 0))

    batches = fit["epoch_loop.batch_progress"]
    per_epoch = stepped["current"]["completed"]
    is_at_end = batches["is_last_batch"] and old == per_epoch * (saved["epoch"] + 1) > 0
    epoch = stated.get("epoch")
    if epoch is None and is_at_end and new is not None and steps % per_epoch == 0:
        epoch = saved["epoch"] + steps // per_epoch
    if epoch is not None and epoch >= 0:
        epochs = epoch - saved["epoch"]
        counters.set("epoch", epoch)
        _shift(fit["epoch_progress"]["total"], epochs)
        _shift(fit["epoch_progress"]["current"], epochs)
        if is_at_end:
            _shift(batches["total"], epochs * batches["current"]["ready"])
