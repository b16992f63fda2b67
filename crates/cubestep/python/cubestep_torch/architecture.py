"""Asks transformers for the order of a model's parameters, which a Trainer's folder does not hold.

The optimizer's state has no names, and a safetensors file sorts its keys. Only the model's class
can tell a query's weights from a key's. This is the one file that imports transformers.
"""

import copy
import functools
import json
from pathlib import Path
from typing import Any

import torch

from .tensors import Weights


class UnknownArchitecture(Exception):
    """It says why, as a clause."""


class Architecture:
    """The model that a folder's `config.json` names, with no values. No code of the folder runs."""

    def __init__(self, folder: Path) -> None:
        path = folder / "config.json"
        if not path.is_file():
            raise UnknownArchitecture("the folder has no config.json to give the model's order")
        try:
            import transformers
        except ImportError as error:
            raise UnknownArchitecture(
                "transformers, which knows the model's order, is not installed"
            ) from error
        self.transformers = transformers
        described = json.loads(path.read_bytes())
        name = (described.get("architectures") or ["of no named class"])[0]
        self.kind: Any = getattr(transformers, name, object)
        if "auto_map" in described or not hasattr(self.kind, "config_class"):
            raise UnknownArchitecture(f"the model, {name}, is not one of transformers' own")
        self.written_by = str(described.get("transformers_version"))
        try:
            self.config = self.kind.config_class.from_json_file(path)
            # Any other kind of attention may need a library or a device that is not here.
            self.config._attn_implementation = "eager"
            with torch.device("meta"):
                self.model = self.kind(self.config)
                self.model.tie_weights()
        except Exception as error:
            raise UnknownArchitecture(f"transformers cannot build {name} ({error!r})") from error

    def is_of_installed_version(self) -> bool:
        """Another version of transformers may list the same parameters in another order."""
        return bool(self.written_by.split(".")[:2] == self.transformers.__version__.split(".")[:2])

    def aliases(self) -> dict[str, list[str]]:
        """All names of each parameter by its first one, in the model's order."""
        names: dict[torch.Tensor, list[str]] = {}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            names.setdefault(parameter, []).append(name)
        return {own[0]: own for own in names.values()}

    def decayed(self) -> set[str]:
        """The parameters that Trainer puts into its first group."""
        trainer = self.transformers.Trainer
        return set(trainer.get_decay_parameter_names(trainer.__new__(trainer), self.model))

    def renamed_weights(self, stored: Weights) -> dict[str, torch.Tensor]:
        """The `stored` weights, which have an older format's names, by the model's names.

        transformers gives all weights one type as it renames and joins them. So they pass through
        it in a type that holds each exactly, and then get their own types back.
        """
        types = list({tensor.dtype for tensor in stored.values() if tensor.is_floating_point()})
        widest = functools.reduce(torch.promote_types, types)
        renamed = self._loaded(stored, widest)
        if len(types) == 1:
            own_types = dict.fromkeys(renamed, widest)
        else:
            own_types = self._traced_types(stored, types, widest)
        return {
            name: tensor.to(own_types[name]) if tensor.is_floating_point() else tensor
            for name, tensor in renamed.items()
        }

    def _traced_types(
        self, stored: Weights, types: list[torch.dtype], widest: torch.dtype
    ) -> dict[str, torch.dtype]:
        """The stored type of each renamed weight. One that joins several types takes the widest."""
        # Each stand-in is filled with the number of its weight's type.
        stand_ins = dict(stored)
        for name, tensor in stored.items():
            if tensor.is_floating_point():
                number = types.index(tensor.dtype)
                stand_ins[name] = torch.full(tensor.shape, number, dtype=torch.bfloat16)
        return {
            name: next((own for n, own in enumerate(types) if (traced == n).all()), widest)
            for name, traced in self._loaded(stand_ins, torch.bfloat16).items()
        }

    def _loaded(self, weights: Weights, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        try:
            model, report = self.kind.from_pretrained(
                None,
                config=copy.deepcopy(self.config),
                state_dict=dict(weights),
                dtype=dtype,
                output_loading_info=True,
            )
        except Exception as error:
            raise UnknownArchitecture(f"transformers cannot load the model ({error!r})") from error
        if report["missing_keys"] or report["unexpected_keys"]:
            raise UnknownArchitecture(f"the weights are not those of {self.kind.__name__}")
        return dict(model.state_dict())
