"""Saves and loads a live model and its optimizers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol, TypeAlias

import torch

from . import format
from .arrays import MU_PRODUCT
from .average import COUNT, Average, averaged, has_average, warn_of_average
from .foreign import expect_exact_load, rule_of_class
from .layout import Layout, Rename
from .names import matching, plain_names
from .reader import open_checkpoint
from .rules import RULES, StateDict, family_of, with_rule
from .several import joined, split
from .state import PathLike, Restored, restore, write_state
from .tensors import Weights, assign

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)

#: One optimizer, or several that each have some of a model's parameters.
Optimizers: TypeAlias = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]


class Scaler(Protocol):
    """What the converter needs of a `torch.amp.GradScaler`."""

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state_dict: StateDict, /) -> None: ...


def _parameters(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The model's parameters, by the names that they would have with no wrapper."""
    wrapped = {
        f"{prefix}.module".lstrip(".")
        for prefix, module in model.named_modules()
        if isinstance(module, _PARALLEL)
    }
    parameters: dict[str, torch.Tensor] = {}
    for name, parameter in model.named_parameters():
        parts = name.split(".")
        kept = (part for at, part in enumerate(parts) if ".".join(parts[: at + 1]) not in wrapped)
        parameters[".".join(kept)] = parameter
    return {plain: parameters[name] for name, plain in plain_names(parameters).items()}


def _each(optimizer: Optimizers) -> list[torch.optim.Optimizer]:
    return list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]


def _groups(optimizer: Optimizers) -> list[StateDict]:
    return [group for own in _each(optimizer) for group in own.param_groups]


def _average_in(second: torch.nn.Module, model: torch.nn.Module) -> Average:
    if set(second.parameters()) == set(model.parameters()):
        raise ValueError("the model for the average is the model itself: pass a copy")
    count = getattr(second, COUNT, None)
    return Average(_parameters(second), None if count is None else int(count))


def _state_dict(optimizer: torch.optim.Optimizer) -> StateDict:
    """The optimizer's state dict, whose groups are known to show the rule of its class."""
    rule = rule_of_class(optimizer)
    state_dict: StateDict = optimizer.state_dict()
    options = getattr(optimizer, "options", {})
    for group in state_dict["param_groups"]:
        if rule == "muon" and (group.get("layout", options.get("layout")) or {}).get("blocks"):
            raise ValueError(
                "the converter would take a matrix in blocks for one matrix: "
                "save and load this optimizer's state_dict() instead"
            )
        if (family := family_of(group)) != ("adam" if rule == "adamw" else rule):
            raise ValueError(
                f"a group of {RULES[rule].kind} has the settings of {RULES[family].kind}: "
                "remove the keys that you added"
            )
    return state_dict | {"param_groups": [with_rule(g, rule) for g in state_dict["param_groups"]]}


def parameter_names(model: torch.nn.Module, optimizer: Optimizers) -> list[str]:
    """The model's name for each parameter, in the optimizer's order, as `--names` takes them."""
    names = {parameter: name for name, parameter in _parameters(model).items()}
    parameters = [parameter for group in _groups(optimizer) for parameter in group["params"]]
    for number, parameter in enumerate(parameters):
        if parameter not in names:
            raise ValueError(
                f"the optimizer's parameter {number}, of shape {list(parameter.shape)}, is not the "
                "model's: pass a module that holds them all, such as a torch.nn.ModuleDict"
            )
    return [names[parameter] for parameter in parameters]


def named_state(model: torch.nn.Module, optimizer: Optimizers) -> StateDict:
    """The optimizer's state dict, with the model's names. Tied weights have their first one.

    That of several optimizers has the groups of them all.
    """
    state_dict = joined([_state_dict(own) for own in _each(optimizer)])
    names = iter(parameter_names(model, optimizer))
    for group in state_dict["param_groups"]:
        group["param_names"] = [next(names) for _ in group["params"]]
    return state_dict


def save(
    model: torch.nn.Module,
    optimizer: Optimizers,
    path: PathLike,
    *,
    owned: bool = True,
    scaler: Scaler | None = None,
    metadata: Mapping[str, str] | None = None,
    average: torch.nn.Module | None = None,
    steps: int | None = None,
) -> None:
    """Write a checkpoint. Pass `owned=False` if cubestep will not own the weights.

    `average` is a second model, which holds an average of the weights. `steps` counts the training
    loop's steps, which PyTorch's SGD and Muon do not.
    """
    write_state(
        named_state(model, optimizer),
        _parameters(model),
        path,
        owned=owned,
        scaler=None if scaler is None else scaler.state_dict(),
        metadata=metadata or {},
        steps=steps,
        average=None if average is None else _average_in(average, model),
    )


def _load_state(optimizer: torch.optim.Optimizer, state_dict: StateDict) -> None:
    optimizer.load_state_dict(state_dict)
    # That rounds NAdam's product to the parameter's type, though NAdam keeps it as it does `step`.
    for group, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        for parameter, number in zip(group["params"], saved["params"], strict=True):
            if (product := state_dict["state"].get(number, {}).get(MU_PRODUCT)) is not None:
                state = optimizer.state[parameter]
                state[MU_PRODUCT] = product.to(state["step"].device)


def _load_average(
    second: torch.nn.Module, model: torch.nn.Module, restored: Restored, weights: Weights
) -> None:
    if not has_average(restored.tensors):
        raise ValueError(f"the checkpoint has no {format.AVERAGE}")
    target = _average_in(second, model)
    keys = target.keys_for(weights, restored.tensors.keys())
    values = averaged(restored.tensors, {**weights, **restored.weights})
    if target.count == 0:
        # The first update would have copied the buffers and the frozen weights, and is now skipped.
        ours = dict(model.named_parameters()) | dict(model.named_buffers())
        theirs = dict(second.named_parameters()) | dict(second.named_buffers())
        theirs.pop(COUNT, None)
        assign(theirs, {to: ours[key] for key, to in matching(ours, theirs).items()})
    assign(target.weights, {keys[key]: own for key, own in values.items()})
    if isinstance(count := getattr(second, COUNT, None), torch.Tensor):
        count.fill_(restored.average_count())
    elif count is not None:
        setattr(second, COUNT, restored.average_count())


def load(
    model: torch.nn.Module,
    optimizer: Optimizers,
    path: PathLike,
    *,
    scaler: Scaler | None = None,
    average: torch.nn.Module | None = None,
    transpose: Sequence[str] | None = None,
    rename: Rename | None = None,
) -> dict[str, str]:
    """Load a checkpoint or a folder of shares, and return the user's metadata.

    `average` is a second model, which takes the checkpoint's average of the weights. `rename`
    maps the checkpoint's names to the model's. `transpose` has patterns for the matrices that the
    checkpoint holds transposed, where it does not say so itself.
    A checkpoint that is damaged or does not fit is a `ValueError`, and changes nothing.
    """
    weights, optimizers = _parameters(model), _each(optimizer)
    for own in optimizers:
        expect_exact_load(own)
    layout = Layout(open_checkpoint(Path(path)), weights, transpose, rename)
    restored = restore(layout, named_state(model, optimizer))
    buffers = dict(model.named_buffers())
    statistics = layout.statistics(buffers)
    restored.take_labels_from(_groups(optimizer))
    if average is None:
        warn_of_average(restored.tensors)
    else:
        _load_average(average, model, restored, weights)
    states = split(restored.state_dict, [own.state_dict() for own in optimizers])
    for own, own_state in zip(optimizers, states, strict=True):
        _load_state(own, own_state)
    assign(weights, restored.weights)
    assign(buffers, statistics)
    if scaler is not None and (state := restored.scaler_state(scaler.state_dict())):
        scaler.load_state_dict(state)
    return restored.metadata
