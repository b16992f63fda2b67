"""A run in one file of `torch.save`: a dict with the model's and the optimizer's state dicts."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .errors import listed, warn
from .replace import replacing
from .rules import StateDict
from .run import Hints, Order, Run, possible_parameters, unpickle
from .several import joined, split
from .state import Restored

#: The key under which the file keeps the user's metadata of a cubestep checkpoint.
METADATA = "cubestep_metadata"

_MODEL_KEYS = ("model", "model_state_dict", "state_dict")
_OPTIMIZER_KEYS = ("optimizer", "optimizer_state_dict")
_NANOGPT_KEYS = {"model", "optimizer", "model_args", "iter_num", "best_val_loss", "config"}


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, dict) and {"state", "param_groups"} <= value.keys()


def _is_scaler(value: Any) -> bool:
    return isinstance(value, dict) and {"scale", "_growth_tracker"} <= value.keys()


def _is_model(value: Any) -> bool:
    return isinstance(value, dict) and any(isinstance(v, torch.Tensor) for v in value.values())


def _parts(saved: Mapping[Any, Any]) -> dict[str, Any]:
    """The file's items. Those of a list, in which Lightning keeps optimizers, are `KEY.INDEX`."""
    parts = {str(key): value for key, value in saved.items()}
    for key, value in saved.items():
        if isinstance(value, list):
            parts |= {f"{key}.{index}": item for index, item in enumerate(value)}
    return parts


def _find(
    parts: dict[str, Any],
    what: str,
    fits: Callable[[Any], bool],
    key: str | None,
    usual: tuple[str, ...],
) -> Any:
    keys = [own for own, value in parts.items() if fits(value)]
    if not keys:
        raise ValueError(
            f"the file has no {what} state among {listed(parts)}: pass a Trainer's checkpoint "
            "folder, or a file with a dict of the model's and the optimizer's state dicts"
        )
    chosen = [own for own in keys if own in usual] or keys if key is None else [key]
    if len(chosen) > 1 or chosen[0] not in keys:
        advice = ", or once for each that trains the model" if what == "optimizer" else ""
        raise ValueError(f"pass --{what}-key with the {what}'s key, one of {listed(keys)}{advice}")
    return parts[chosen[0]]


def _optimizers(parts: dict[str, Any], keys: Sequence[str]) -> list[StateDict]:
    """The state dicts that the user names, or else the file's only or usual one."""
    if keys:
        return [_find(parts, "optimizer", _is_optimizer, key, ()) for key in keys]
    usual = _find(parts, "optimizer", _is_optimizer, None, _OPTIMIZER_KEYS)
    if others := [key for key, own in parts.items() if _is_optimizer(own) and own is not usual]:
        warn(f"the optimizers {listed(others)} are passed over: pass --optimizer-key for each")
    return [usual]


class TorchFile(Run):
    def __init__(self, path: Path, hints: Hints) -> None:
        self.saved = unpickle(path, hints)
        parts = _parts(self.saved) if isinstance(self.saved, Mapping) else {}
        self.optimizers = _optimizers(parts, hints.optimizer_keys)
        self.model = _find(parts, "model", _is_model, hints.model_key, _MODEL_KEYS)
        scalers = [key for key, value in parts.items() if _is_scaler(value)]
        if len(scalers) > 1:
            raise ValueError(f"the file has the scalers {listed(scalers)}: save it with only one")
        self.is_nanogpt = parts.keys() >= _NANOGPT_KEYS
        super().__init__(
            optimizer=joined(self.optimizers),
            weights={k: v for k, v in self.model.items() if isinstance(v, torch.Tensor)},
            scaler=parts[scalers[0]] if scalers else None,
            metadata=dict(parts.get(METADATA, {})),
            rule="adamw" if self.is_nanogpt else None,
        )

    def order(self, hints: Hints) -> Order:
        # A state dict lists the parameters in the order of `parameters()`, with buffers between.
        order = Order(possible_parameters(self.weights))
        if self.is_nanogpt and [len(own["param_groups"]) for own in self.optimizers] == [2]:
            # nanoGPT decays the parameters of two or more axes, and has the rest in a second group.
            order.recipe = [
                [name for name in order.names if (self.weights[name].ndim >= 2) == decays]
                for decays in (True, False)
            ]
        return order

    def save(self, restored: Restored, out: Path) -> None:
        self.model.update(self.weights)
        states = split(restored.state_dict, self.optimizers)
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.update(state)
        if self.scaler is not None:
            self.scaler.update(restored.scaler_state(self.scaler) or {})
        if restored.metadata or METADATA in self.saved:
            self.saved[METADATA] = restored.metadata
        with replacing(out) as file:
            torch.save(self.saved, file)
