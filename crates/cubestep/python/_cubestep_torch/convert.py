"""The command's two directions, for a file of `torch.save` or a Trainer's folder."""

from collections.abc import Mapping
from pathlib import Path

import torch

from .arrays import layout_in
from .average import warn_of_average
from .errors import listed, warn
from .reader import open_checkpoint
from .run import Hints, Run, memory_of
from .state import members_in, restore, write
from .tensors import assign
from .torch_file import TorchFile
from .trainer import TrainerFolder


def _open_run(path: Path, hints: Hints) -> Run:
    run = TrainerFolder(path, hints) if path.is_dir() else TorchFile(path, hints)
    run.tie(hints)
    return run


def from_torch(
    source: Path, checkpoint: Path, hints: Hints, *, owned: bool, metadata: Mapping[str, str]
) -> None:
    if checkpoint.exists() and checkpoint.samefile(source):
        raise ValueError(f"the checkpoint would replace {source}: pass another path for it")
    run = _open_run(source, hints)
    write(
        run.named_optimizer(hints),
        run.weights,
        checkpoint,
        owned=owned,
        scaler=run.scaler,
        metadata={**run.metadata, **metadata},
        steps=run.steps,
    )


def to_torch(source: Path, checkpoint: Path, out: Path, hints: Hints) -> None:
    opened, run = open_checkpoint(checkpoint), _open_run(source, hints)
    template = run.named_optimizer(hints)
    numbers = {key: n for group in members_in(template, run.weights) for key, n in group.items()}
    # Saved weights may have lost the live parameter's strides or type. Its old moments have not.
    layouts = dict(run.weights)
    for key, number in numbers.items():
        layout = layout_in(template["state"].get(number, {}))
        if layout is not None and not layout.is_sparse and layout.shape == layouts[key].shape:
            layouts[key] = layout
    restored = restore(opened, template, layouts)
    warn_of_average(restored.tensors)

    _refuse_lost_ties(run, hints, [key for key in numbers if key in restored.weights], set(numbers))
    assign(run.weights, restored.weights)
    if stale := numbers.keys() - restored.weights.keys():
        warn(f"the checkpoint has no weights for {listed(stale)}, so they stay as in {source}")
    restored.take_labels_from(run.optimizer["param_groups"])
    run.save(restored, out)


def _refuse_lost_ties(run: Run, hints: Hints, replaced: list[str], trained: set[str]) -> None:
    """Copying a state dict to the CPU unties its weights.

    The copy would keep its old values, and `load_state_dict` would write them over the new ones.
    """
    in_use = {memory_of(run.weights[key]) for key in trained}
    others = [key for key, tensor in run.weights.items() if memory_of(tensor) not in in_use]
    frozen = run.frozen(hints, others)
    for other in (key for key in others if key not in frozen):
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
