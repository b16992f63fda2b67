"""The command's two directions, for a file of `torch.save` or a Trainer's folder."""

from collections.abc import Mapping
from pathlib import Path

import torch

from .arrays import layout_in
from .average import averaged, has_average
from .counters import Count, Progress
from .errors import listed, warn
from .layout import Layout
from .reader import open_checkpoint
from .rules import StateDict
from .run import STATISTICS, Hints, Run, memory_of
from .state import Restored, latest_step, members_in, restore, write_state
from .tensors import Weights, assign
from .torch_file import TorchFile
from .trainer import TrainerFolder
from .weights_file import read_weights


def _open_run(path: Path, hints: Hints) -> Run:
    run = TrainerFolder(path, hints) if path.is_dir() else TorchFile(path, hints)
    run.tie(hints)
    return run


def from_torch(
    source: Path, checkpoint: Path, hints: Hints, *, owned: bool, metadata: Mapping[str, str]
) -> None:
    for read in (source, hints.model):
        if read is not None and checkpoint.exists() and checkpoint.samefile(read):
            raise ValueError(f"the checkpoint would replace {read}: pass another path for it")
    run = _open_run(source, hints)
    optimizer = run.named_optimizer(hints)
    trained = [key for group in members_in(optimizer, run.weights) for key in group]
    write_state(
        optimizer,
        run.weights,
        checkpoint,
        owned=owned,
        scaler=run.scaler,
        metadata={**run.metadata, **metadata},
        steps=run.steps if hints.steps is None else hints.steps,
        average=None if hints.no_average else run.average(trained),
    )


def to_torch(source: Path, checkpoint: Path, out: Path, hints: Hints) -> None:
    opened = open_checkpoint(checkpoint)
    run = _open_run(source, hints)
    template = run.named_optimizer(hints)
    numbers = {key: n for group in members_in(template, run.weights) for key, n in group.items()}
    # Saved weights may have lost the live parameter's strides or type. Its old moments have not.
    likes = dict(run.weights)
    for key, number in numbers.items():
        like = layout_in(template["state"].get(number, {}))
        if like is not None and not like.is_sparse and like.shape == likes[key].shape:
            likes[key] = like
    layout = Layout(opened, likes, hints.transpose, hints.renamed)
    restored = restore(layout, template)

    passed = layout.statistics(run.weights)
    if hints.weights is not None:
        passed |= read_weights(hints.weights, hints, layout, restored.tensors)
    new = _new_weights(run, restored, passed, hints)
    _refuse_lost_ties(run, hints, new, set(numbers))
    has_changed = any(
        not run.weights[key].equal(new[key].to(run.weights[key].dtype)) for key in restored.tensors
    )
    progress = _progress(run, template, restored, hints, has_changed)
    if hints.weights is not None and not (has_changed or restored.weights):
        _refuse_old_weights(progress, restored, hints.weights)
    old = [key for key in run.weights if key.endswith(STATISTICS) and key not in new]
    if old and progress.has_moved:
        warn(f"{listed(old)} stay as in {source}: pass --weights FILE with the trained model's")

    _put_average(run, restored, new, hints)
    assign(run.weights, new)
    restored.take_labels_from(run.optimizer["param_groups"])
    run.save(restored, progress, out)


def _new_weights(run: Run, restored: Restored, passed: Weights, hints: Hints) -> Weights:
    """The values that replace the run's. A tied weight has them under each of its names."""
    by_memory = {memory_of(run.weights[key]): values for key, values in passed.items()}
    for key, values in restored.weights.items():
        memory = memory_of(run.weights[key])
        own = by_memory.get(memory)
        if own is not None and not _is_rounding_of(own, values, run.weights[key].dtype):
            raise ValueError(
                f"{key!r} differs between the checkpoint and {hints.weights}: pass the weights "
                "that were saved at the checkpoint's step"
            )
        by_memory[memory] = values
    new = {k: by_memory[memory_of(v)] for k, v in run.weights.items() if memory_of(v) in by_memory}
    if missing := restored.tensors.keys() - new.keys():
        where = "" if hints.weights is None else f", nor has {hints.weights}"
        raise ValueError(
            f"the checkpoint has no weights for {listed(missing)}{where}: pass --weights FILE, "
            "with the model's weights at the checkpoint's step"
        )
    return new


def _is_rounding_of(passed: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether both give the same weights in a model of type `dtype`."""
    rounded = [exact, exact.to(dtype)]
    if dtype == torch.bfloat16:
        # A split master rounds a tie away from zero.
        away = ((exact.float().view(torch.int32) + 0x8000) & -0x10000).view(torch.float32)
        rounded.append(torch.where(exact.isnan(), exact, away))
    return any(
        passed.allclose(own.to(passed.dtype), rtol=0, atol=0, equal_nan=True) for own in rounded
    )


def _progress(
    run: Run, template: StateDict, restored: Restored, hints: Hints, has_changed: bool
) -> Progress:
    taken = latest_step(template)
    if taken is None:
        taken = run.steps
    old = None if taken is None else Count(taken, taken if run.steps is None else run.steps)

    new = None
    if hints.steps is not None:
        new = Count(max(hints.steps - restored.skipped_steps, 0), hints.steps)
    elif restored.is_counted:
        skipped = restored.skipped_steps
        # A checkpoint of a live optimizer lacks the steps that PyTorch had skipped by then.
        if old is not None and restored.steps >= old.taken:
            skipped = max(skipped, old.loop - old.taken)
        new = Count(restored.steps, restored.steps + skipped)
    elif run.steps is not None:
        raise ValueError(
            "the checkpoint does not count the steps that SGD or Muon took in PyTorch: pass "
            "--steps N, with all the steps of the run"
        )
    has_stepped = old is not None and new is not None and old != new
    return Progress(old, new, has_moved=has_changed or has_stepped)


def _refuse_old_weights(progress: Progress, restored: Restored, path: Path) -> None:
    """The weights in `path` are the run's old ones, which is right only if no step changed them."""
    is_training = any(group["lr"] for group in restored.state_dict["param_groups"])
    if progress.old and progress.new and progress.old.taken != progress.new.taken and is_training:
        raise ValueError(
            f"{path} has the weights of step {progress.old.taken}, and the checkpoint is of step "
            f"{progress.new.taken}: pass the weights that were saved with the checkpoint"
        )


def _put_average(run: Run, restored: Restored, new: Weights, hints: Hints) -> None:
    """Give the run the checkpoint's average, or else start its own again at the new weights."""
    trained = list(restored.tensors)
    if hints.no_average:
        run.restart_average(trained, new)
    elif has_average(restored.tensors):
        averages = averaged(restored.tensors, new)
        by_memory = {memory_of(run.weights[key]): values for key, values in averages.items()}
        values = {key: by_memory.get(memory_of(run.weights[key]), own) for key, own in new.items()}
        run.set_average(trained, values, restored.average_count())
    elif (own := run.average(trained)) is not None and own.count != 0:
        raise ValueError(
            "the checkpoint has no average of the weights, and PyTorch's run has an old one: pass "
            "--no-average to start it again at the new weights"
        )


def _refuse_lost_ties(run: Run, hints: Hints, new: Weights, trained: set[str]) -> None:
    """Copying a state dict to the CPU unties its weights.

    The copy would keep its old values, and `load_state_dict` would write them over the new ones.
    """
    in_use = {memory_of(run.weights[key]) for key in trained}
    others = [key for key, tensor in run.weights.items() if memory_of(tensor) not in in_use]
    frozen = run.frozen(hints, others)
    replaced = [key for key in new if key in trained]
    for other in (key for key in others if key not in frozen and key not in new):
        copy = run.weights[other]
        for key in replaced:
            own = run.weights[key]
            is_alike = (copy.shape, copy.dtype, copy.layout) == (own.shape, own.dtype, own.layout)
            # Layers that start as all zeros or all ones are equal by chance.
            if is_alike and torch.equal(copy, own) and (own != own.flatten()[:1]).any():
                raise ValueError(
                    f"{other!r} is a copy of {key!r}: pass --tied {other}={key} if the model ties "
                    f"them, or else --frozen {other}"
                )
