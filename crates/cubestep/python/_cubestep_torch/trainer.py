"""A run in a checkpoint folder of Hugging Face's `Trainer`."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from .architecture import Architecture, UnknownArchitecture
from .errors import warn
from .replace import temporary_beside
from .run import Hints, Order, Run, memory_of, possible_parameters, unpickle
from .state import Restored, latest_step

OPTIMIZER, SCHEDULER, SCALER = "optimizer.pt", "scheduler.pt", "scaler.pt"
PROGRESS = "trainer_state.json"
#: The file in which the folder keeps the user's metadata of a cubestep checkpoint.
METADATA = "cubestep_metadata.json"
#: Each may instead be several files, which `NAME.index.json` lists.
WEIGHTS = (
    "model.safetensors",
    "pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from error


def _weights_files(folder: Path) -> tuple[str, list[str]]:
    """The name of the weights as one file, and the files that hold them."""
    for name in WEIGHTS:
        if (folder / name).is_file():
            return name, [name]
        if shards := _read_json(folder / f"{name}.index.json").get("weight_map"):
            return name, sorted({Path(shard).name for shard in shards.values()})
    raise ValueError(f"{folder} has no weights, such as {WEIGHTS[0]}")


def _read_weights(path: Path, hints: Hints) -> dict[str, torch.Tensor]:
    try:
        return dict(load_file(path) if path.suffix == ".safetensors" else unpickle(path, hints))
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error


class TrainerFolder(Run):
    def __init__(self, folder: Path, hints: Hints) -> None:
        if not (folder / OPTIMIZER).is_file():
            raise ValueError(
                f"{folder} has no {OPTIMIZER}: pass a Trainer's checkpoint-N folder, "
                "from a run without save_only_model, DeepSpeed or FSDP"
            )
        self.folder, self.hints, self.progress = folder, hints, _read_json(folder / PROGRESS)
        self.weights_name, self.weights_files = _weights_files(folder)
        weights: dict[str, torch.Tensor] = {}
        for name in self.weights_files:
            weights |= _read_weights(folder / name, hints)
        #: The names that the files have, which a tied weight keeps when it is written again.
        self.stored = set(weights)
        super().__init__(
            optimizer=unpickle(folder / OPTIMIZER, hints),
            weights=weights,
            scaler=unpickle(folder / SCALER, hints) if (folder / SCALER).exists() else None,
            metadata=_read_json(folder / METADATA),
            steps=self.progress.get("global_step"),
            # Trainer itself offers no Adam but AdamW.
            rule="adamw",
        )
        if not (isinstance(self.optimizer, dict) and "param_groups" in self.optimizer):
            raise ValueError(f"{folder / OPTIMIZER} is not an optimizer's state dict")

    def order(self, hints: Hints) -> Order:
        try:
            architecture = Architecture(self.folder)
            order = Order(self._take_names_of(architecture))
        except UnknownArchitecture as reason:
            return Order(possible_parameters(self.weights), unknown=str(reason))
        groups = self.optimizer["param_groups"]
        if not (architecture.is_of_installed_version() or hints.in_model_order):
            order.advice = f", or install transformers {architecture.written_by}, which wrote it"
        elif len(groups) == 2 and groups[1]["weight_decay"] == 0:
            decayed = architecture.decayed()
            order.recipe = [
                [name for name in order.names if (name in decayed) == decays]
                for decays in (True, False)
            ]
        return order

    def _take_names_of(self, architecture: Architecture) -> list[str]:
        """Give `weights` the first name of each parameter, and return those in order."""
        aliases = architecture.aliases()
        if any(self.weights.keys().isdisjoint(own) for own in aliases.values()):
            self.weights = architecture.renamed_weights()
        for name, own in aliases.items():
            first, *rest = (alias for alias in own if alias in self.weights)
            tensor = self.weights[first]
            if tensor.shape != architecture.model.get_parameter(name).shape:
                raise UnknownArchitecture(f"{name!r} does not have the shape of config.json")
            if not all(tensor.equal(self.weights[alias]) for alias in rest):
                raise UnknownArchitecture(f"config.json ties {own}, whose values differ")
            self.weights |= dict.fromkeys([name, *rest], tensor)
        return list(aliases)

    def save(self, restored: Restored, out: Path) -> None:
        if out.exists() and not (out.is_dir() and not any(out.iterdir())):
            raise ValueError(f"{out} exists: pass a new folder to --out")
        if out.resolve().is_relative_to(self.folder.resolve()):
            raise ValueError(f"{out} is inside {self.folder}: pass a folder beside it to --out")
        out.parent.mkdir(parents=True, exist_ok=True)
        # Trainer resumes from the newest folder that it finds, so a partial one must not be seen.
        temporary = temporary_beside(out.resolve())
        try:
            stale = {*self.weights_files, f"{self.weights_name}.index.json", OPTIMIZER, METADATA}
            shutil.copytree(
                self.folder,
                temporary,
                ignore=lambda at, _: stale if Path(at) == self.folder else (),
                copy_function=shutil.copyfile,
            )
            self._fill(temporary, restored)
            temporary.replace(out.resolve())
        finally:
            shutil.rmtree(temporary, ignore_errors=True)

    def _fill(self, folder: Path, restored: Restored) -> None:
        torch.save(restored.state_dict, folder / OPTIMIZER)
        self._save_weights(folder / self.weights_name)
        if scaler := restored.scaler_state(self.scaler):
            torch.save(scaler, folder / SCALER)
        if restored.metadata:
            (folder / METADATA).write_text(json.dumps(restored.metadata, indent=2))
        if self.steps is None:
            return

        # Trainer finds its place in the data by this count, which includes skipped steps.
        steps = restored.steps + restored.skipped_steps
        progress = self.progress | {"global_step": steps}
        if self.steps and progress.get("epoch"):
            progress["epoch"] *= steps / self.steps
        (folder / PROGRESS).write_text(json.dumps(progress, indent=2, sort_keys=True) + "\n")
        if (folder / SCHEDULER).exists():
            before = latest_step(self.optimizer) or self.steps
            scheduler = unpickle(folder / SCHEDULER, self.hints)
            rates = [group["lr"] for group in restored.state_dict["param_groups"]]
            torch.save(_advanced(scheduler, restored.steps - before, rates), folder / SCHEDULER)

    def _save_weights(self, path: Path) -> None:
        if path.suffix != ".safetensors":
            torch.save(self.weights, path)
            return
        # The format has no ties. Of a tied weight's names, the files' own goes first and is kept.
        kept: dict[object, str] = {}
        for name in sorted(self.weights, key=lambda name: name not in self.stored):
            kept.setdefault(memory_of(self.weights[name]), name)
        weights = {name: self.weights[name].contiguous() for name in kept.values()}
        save_file(weights, path, {"format": "pt"})
        shutil.copymode(path.with_name(OPTIMIZER), path)


def _advanced(scheduler: dict[str, Any], steps: int, rates: list[Any]) -> dict[str, Any]:
    """A scheduler's state after `steps` more steps, which ended at these rates."""
    # A scheduler that follows a metric has no such count, and one made of others has their states.
    if "_step_count" not in scheduler:
        if steps:
            warn(f"{SCHEDULER} is not a plain function of the step, so it is copied as it was")
        return scheduler
    counts = {key: scheduler[key] + steps for key in ("last_epoch", "_step_count")}
    return scheduler | counts | {"_last_lr": rates}
