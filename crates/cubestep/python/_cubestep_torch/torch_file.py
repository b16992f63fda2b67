"""A run in one file of `torch.save`: a dict with the model's and the optimizer's state dicts."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from .errors import listed
from .replace import replacing
from .run import Hints, Order, Run, possible_parameters, unpickle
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
        raise ValueError(f"pass --{what}-key with the {what}'s key, one of {listed(keys)}")
    return parts[chosen[0]]


class TorchFile(Run):
    def __init__(self, path: Path, hints: Hints) -> None:
        self.saved = unpickle(path, hints)
        parts = _parts(self.saved) if isinstance(self.saved, Mapping) else {}
        optimizer = _find(parts, "optimizer", _is_optimizer, hints.optimizer_key, _OPTIMIZER_KEYS)
        self.model = _find(parts, "model", _is_model, hints.model_key, _MODEL_KEYS)
        scalers = [key for key, value in parts.items() if _is_scaler(value)]
        if len(scalers) > 1:
            raise ValueError(f"the file has the scalers {listed(scalers)}: save it with only one")
        self.is_nanogpt = parts.keys() >= _NANOGPT_KEYS
        super().__init__(
            optimizer=optimizer,
            weights={k: v for k, v in self.model.items() if isinstance(v, torch.Tensor)},
            scaler=parts[scalers[0]] if scalers else None,
            metadata=dict(parts.get(METADATA, {})),
            rule="adamw" if self.is_nanogpt else None,
        )

    def order(self, hints: Hints) -> Order:
        # A state dict lists the parameters in the order of `parameters()`, with buffers between.
        order = Order(possible_parameters(self.weights))
        if self.is_nanogpt and len(self.optimizer["param_groups"]) == 2:
            # nanoGPT decays the parameters of two or more axes, and has the rest in a second group.
            order.recipe = [
                [name for name in order.names if (self.weights[name].ndim >= 2) == decays]
                for decays in (True, False)
            ]
        return order

    def save(self, restored: Restored, out: Path) -> None:
        self.model.update(self.weights)
        self.optimizer.update(restored.state_dict)
        if self.scaler is not None:
            self.scaler.update(restored.scaler_state(self.scaler) or {})
        if restored.metadata or METADATA in self.saved:
            self.saved[METADATA] = restored.metadata
        with replacing(out) as file:
            torch.save(self.saved, file)
