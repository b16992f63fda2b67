"""A run in one file of `torch.save`: a dict with the model's and the optimizer's state dicts."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from . import lightning
from .average import Average
from .counters import Counters, Progress
from .errors import listed, warn
from .file_average import OWN_KEY, AveragePlace, averages_among, is_average, other_models
from .foreign import expect_known_parts
from .items import words_of
from .loading import is_safetensors, read_safetensors, unpickle
from .replace import replacing
from .rules import StateDict, family_of
from .run import Hints, Order, Run, possible_parameters
from .several import joined, keyed_as, numbered, split
from .state import Restored
from .tensors import Weights

#: The key under which the file keeps the user's metadata of a cubestep checkpoint.
METADATA = "cubestep_metadata"

_MODEL_KEYS = ("model", "model_state_dict", "state_dict")
_NANOGPT_KEYS = {"model", "optimizer", "model_args", "iter_num", "best_val_loss", "config"}
_TIMM_KEYS = {"epoch", "arch", "version", "state_dict", "optimizer"}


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


def _candidates(parts: dict[str, Any], what: str, fits: Callable[[Any], bool]) -> list[str]:
    keys = [key for key, value in parts.items() if fits(value)]
    if not keys:
        raise ValueError(
            f"the file has no {what} state among {listed(parts)}: pass a Trainer's checkpoint "
            "folder, a file with a dict of the model's and the optimizer's state dicts, or the "
            "optimizer's own file with --model FILE"
        )
    return keys


def model_in(saved: Mapping[Any, Any], key: str | None) -> StateDict:
    """The state dict that the user names, or else that of the weights which the run trains."""
    parts = _parts(saved)
    keys = _candidates(parts, "model", _is_model)
    if lightning.average_in(saved) is not None:
        keys = [lightning.TRAINED_KEY]
        chosen = keys
    else:
        chosen = [own for own in keys if own in _MODEL_KEYS] or keys
    if key is not None:
        chosen = [key]
    elif len(chosen) == 1 and is_average(chosen[0], parts[chosen[0]]):
        raise ValueError(
            f"{chosen[0]!r} seems to be an average of the weights: pass --model-key with the key "
            f"of the weights that the optimizer trains, one of {listed(keys)}"
        )
    if len(chosen) > 1 or chosen[0] not in keys:
        raise ValueError(f"pass --model-key with the trained model's key, one of {listed(keys)}")
    model: StateDict = parts[chosen[0]]
    return model


def _optimizer_keys(parts: dict[str, Any], stated: Sequence[str]) -> list[str]:
    """The keys that the user names, or else that of the file's only optimizer."""
    keys = _candidates(parts, "optimizer", _is_optimizer)
    if not set(stated) <= set(keys) or (not stated and len(keys) > 1):
        raise ValueError(
            f"pass --optimizer-key for each of the optimizers {listed(keys)} that trains the model"
        )
    return list(stated or keys)


def _rates_of(optimizer: StateDict) -> list[Any]:
    return [group["lr"] for group in optimizer["param_groups"]]


class TorchFile(Run):
    def __init__(self, path: Path, hints: Hints) -> None:
        self.hints = hints
        self.is_sorted = hints.model is not None and is_safetensors(hints.model)
        self.saved = self._read(path)
        parts = _parts(self.saved)
        keys = _optimizer_keys(parts, hints.optimizer_keys)
        self.optimizers = [parts[key] for key in keys]
        for optimizer in self.optimizers:
            expect_known_parts(optimizer, hints.ignore_keys)
        self.other_optimizers = {
            key: part for key, part in parts.items() if _is_optimizer(part) and key not in keys
        }
        self.model = model_in(self.saved, hints.model_key)
        scalers = [key for key, value in parts.items() if _is_scaler(value)]
        if len(scalers) > 1:
            raise ValueError(f"the file has the scalers {listed(scalers)}: save it with only one")
        self.is_nanogpt = parts.keys() >= _NANOGPT_KEYS
        self.is_lightnings = lightning.is_lightnings(self.saved)
        super().__init__(
            optimizer=joined([numbered(optimizer) for optimizer in self.optimizers]),
            weights={k: v for k, v in self.model.items() if isinstance(v, torch.Tensor)},
            scaler=parts[scalers[0]] if scalers else None,
            metadata=dict(parts.get(METADATA, {})),
            rule="adamw" if self.is_nanogpt else None,
        )
        if self.is_nanogpt:
            self.steps = int(parts["iter_num"])
        elif self.is_lightnings:
            self.steps = lightning.steps_of(self.saved)
        if parts.keys() >= _TIMM_KEYS and hints.rule is None:
            self._refuse_older_sgdw()
        self.other_models = other_models(self.saved, self.weights, self._converted_parts())
        self.averages = self._find_averages()

    def _read(self, path: Path) -> dict[Any, Any]:
        """The file's dict. With `--model`, it is one dict for both files."""
        saved = unpickle(path, trust=self.hints.trust_pickle)
        if not isinstance(saved, dict):
            return {}
        if self.hints.model is None:
            return saved
        if self.is_sorted:
            model = read_safetensors(self.hints.model)[0]
        else:
            model = unpickle(self.hints.model, trust=self.hints.trust_pickle)
        if _is_optimizer(saved):
            saved = {"optimizer": saved}
        if not saved.keys().isdisjoint(_MODEL_KEYS):
            raise ValueError(f"{path} has a model of its own: leave out --model")
        return saved | {"model": model}

    def _refuse_older_sgdw(self) -> None:
        """Until it gained `caution`, timm's SGDW had the very keys of PyTorch 2.2's SGD."""
        for group in self.optimizer["param_groups"]:
            is_alike = "differentiable" in group and group.keys().isdisjoint({"fused", "caution"})
            if is_alike and family_of(group) == "sgd" and group["weight_decay"]:
                raise ValueError(
                    "the optimizer may be timm's SGDW, whose decay cubestep would not repeat: "
                    "pass --rule sgd if it is torch.optim.SGD"
                )

    def _converted_parts(self) -> list[object]:
        return [self.model, *self.optimizers, *self.other_optimizers.values(), self.scaler]

    def _find_averages(self) -> list[AveragePlace]:
        place = lightning.average_in(self.saved)
        key = self.hints.average_key
        if place is not None and key in (None, place.path):
            return [place]
        return averages_among(self.other_models, key)

    def order(self, hints: Hints) -> Order:
        # A state dict lists the parameters in the order of `parameters()`, with buffers between.
        order = Order(possible_parameters(self.weights))
        if self.is_sorted:
            order.unknown = "a safetensors file does not keep the model's order"
        elif self.is_nanogpt and [len(own["param_groups"]) for own in self.optimizers] == [2]:
            # nanoGPT decays the parameters of two or more axes, and has the rest in a second group.
            order.recipe = [
                [name for name in order.names if (self.weights[name].ndim >= 2) == decays]
                for decays in (True, False)
            ]
        return order

    def average(self, trained: Collection[str]) -> Average | None:
        if inside := self._inner_averages(trained):
            raise ValueError(
                f"the model's {listed(inside)} may be an average, which the converter cannot "
                "pair with the weights: pass --no-average to go on without it"
            )
        if not self.averages:
            return None
        if len(self.averages) > 1:
            paths = [place.path for place in self.averages]
            raise ValueError(f"pass --average-key with one of {listed(paths)}, or --no-average")
        average = self.averages[0].read()
        try:
            average.keys_for(self.weights, trained)
        except ValueError as error:
            raise ValueError(
                f"{self.averages[0].path!r} seems to be an average of the weights, but {error}: "
                "pass --no-average to go on without it"
            ) from error
        return average

    def _inner_averages(self, trained: Collection[str]) -> list[str]:
        """The model's own modules, such as `model_ema`, that hold an average and do not train."""
        modules = {key.partition(".")[0] for key in self.weights if "." in key}
        modules -= {key.partition(".")[0] for key in trained}
        return [module for module in modules if "ema" in words_of(module)]

    def set_average(self, trained: Collection[str], values: Weights, count: int) -> None:
        if self.average(trained) is None:
            self.saved[OWN_KEY] = {key: own.clone() for key, own in self.weights.items()}
            self.averages = [AveragePlace(OWN_KEY, self.saved[OWN_KEY])]
            warn(f"the file had no average of the weights, so it is under the new key {OWN_KEY!r}")
        self._fill(self.averages[0], trained, values, count)

    def restart_average(self, trained: Collection[str], weights: Weights) -> None:
        left = self._inner_averages(trained)
        for place in self.averages:
            try:
                self._fill(place, trained, weights, 0)
            except ValueError:
                left.append(place.path)
        if left:
            warn(f"the average in {listed(left)} stays as it was")

    def _fill(
        self, place: AveragePlace, trained: Collection[str], values: Weights, count: int
    ) -> None:
        keys = place.read().keys_for(self.weights, trained)
        for key in keys.keys() & values.keys():
            # The old tensor may share its memory with the model's.
            place.state[keys[key]] = torch.empty_like(place.state[keys[key]]).copy_(values[key])
        place.set_count(count)

    def save(self, restored: Restored, progress: Progress, out: Path) -> None:
        states = split(restored.state_dict, [numbered(own) for own in self.optimizers])
        self._advance(states, progress)
        self.model.update(self.weights)
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.update(keyed_as(optimizer, state))
        if self.scaler is not None:
            self.scaler.update(restored.scaler_state(self.scaler) or {})
        if restored.metadata or METADATA in self.saved:
            self.saved[METADATA] = restored.metadata
        others = {place.path for place in self.other_models} | self.other_optimizers.keys()
        others -= {place.path for place in self.averages}
        if others and progress.has_moved:
            warn(f"{listed(others)} stay as they were: if one is an average, pass --average-key")
        with replacing(out) as file:
            torch.save(self.saved, file)

    def _advance(self, states: Sequence[StateDict], progress: Progress) -> None:
        """Advance the file's counters. The optimizers still have their old rates."""
        old = [*self.optimizers, *self.other_optimizers.values()]
        new = [*map(_rates_of, states), *(None for _ in self.other_optimizers)]

        def rates_of(scheduler: StateDict) -> Sequence[Any] | None:
            # Among several optimizers, a scheduler's own has the rates that it last set.
            found = [
                rates
                for optimizer, rates in zip(old, new, strict=True)
                if len(old) == 1 or _rates_of(optimizer) == scheduler.get("_last_lr")
            ]
            return found[0] if found and all(rates == found[0] for rates in found) else None

        taken = [*self._converted_parts(), *(place.state for place in self.averages)]
        if self.is_lightnings:
            taken.append(self.saved.get("loops"))
        counters = Counters(self.saved, taken, rates_of)
        if self.is_nanogpt and progress.new is not None:
            counters.set("iter_num", progress.new.loop)
        if self.is_lightnings:
            lightning.advance(self.saved, counters, progress, self.hints.counters)
        counters.set_stated(self.hints.counters)
        counters.follow(progress, apart_from="global_step" if self.is_lightnings else None)
        counters.name_the_rest(progress)
