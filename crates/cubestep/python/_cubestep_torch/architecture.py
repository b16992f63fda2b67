"""Asks transformers for the order of a model's parameters, which a Trainer's folder does not hold.

The optimizer's state has no names, and a safetensors file sorts its keys. Only the model's class
can tell a query's weights from a key's. This is the one file that imports transformers.
"""

import json
from pathlib import Path
from typing import Any

import torch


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
        self.folder, self.transformers = folder, transformers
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

    def renamed_weights(self) -> dict[str, torch.Tensor]:
        """The folder's weights by the model's names, where the files have an older format's."""
        try:
            model, report = self.kind.from_pretrained(
                self.folder, config=self.config, local_files_only=True, output_loading_info=True
            )
        except Exception as error:
            raise UnknownArchitecture(f"transformers cannot load the model ({error!r})") from error
        if report["missing_keys"] or report["unexpected_keys"]:
            raise UnknownArchitecture(f"the weights are not those of {self.kind.__name__}")
        return dict(model.state_dict())
