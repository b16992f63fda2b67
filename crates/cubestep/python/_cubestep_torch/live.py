"""Saves and loads a live model and its optimizer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import torch

from .names import plain_names
from .reader import open_checkpoint
from .rules import StateDict, with_rule
from .state import PathLike, restore, write
from .tensors import assign

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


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


def _rule(optimizer: torch.optim.Optimizer) -> str:
    # Accelerate wraps an optimizer, and keeps it in this attribute.
    inner = getattr(optimizer, "optimizer", optimizer)
    # AdamW is a subclass of Adam, so it goes first.
    for known in (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD):
        if isinstance(inner, known):
            return str(known.__name__).lower()
    kind = f"{type(inner).__module__}.{type(inner).__name__}"
    raise ValueError(f"the optimizer is {kind}, and not PyTorch's AdamW, Adam or SGD")


def parameter_names(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> list[str]:
    """The model's name for each parameter, in the optimizer's order, as `--names` takes them."""
    names = {parameter: name for name, parameter in _parameters(model).items()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for number, parameter in enumerate(parameters):
        if parameter not in names:
            raise ValueError(
                f"the optimizer's parameter {number}, of shape {list(parameter.shape)}, is not the "
                "model's: pass a module that holds them all, such as a torch.nn.ModuleDict"
            )
    return [names[parameter] for parameter in parameters]


def named_state(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> StateDict:
    """The optimizer's state dict, with the model's names. Tied weights have their first one."""
    rule, names = _rule(optimizer), iter(parameter_names(model, optimizer))
    state_dict: StateDict = optimizer.state_dict()
    groups = [
        with_rule(group, rule) | {"param_names": [next(names) for _ in group["params"]]}
        for group in state_dict["param_groups"]
    ]
    return state_dict | {"param_groups": groups}


def save(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    path: PathLike,
    *,
    owned: bool = True,
    scaler: Scaler | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a checkpoint. Pass `owned=False` if cubestep will not own the weights."""
    write(
        named_state(model, optimizer),
        _parameters(model),
        path,
        owned=owned,
        scaler=None if scaler is None else scaler.state_dict(),
        metadata=metadata,
    )


def load(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    path: PathLike,
    *,
    scaler: Scaler | None = None,
) -> dict[str, str]:
    """Load a checkpoint or a folder of shares, and return the user's metadata.

    A checkpoint that is damaged or does not fit is a `ValueError`, and changes nothing.
    """
    weights = _parameters(model)
    restored = restore(open_checkpoint(Path(path)), named_state(model, optimizer), weights)
    restored.take_labels_from(optimizer.param_groups)
    optimizer.load_state_dict(restored.state_dict)
    assign(weights, restored.weights)
    if scaler is not None and (state := restored.scaler_state(scaler.state_dict())):
        scaler.load_state_dict(state)
    return restored.metadata
