"""A run in a checkpoint folder of Hugging Face's `Trainer`, or of Accelerate's `save_state`."""

import json
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from . import schedulers
from .architecture import Architecture, UnknownArchitecture
from .average import Average
from .counters import Counters, Progress
from .errors import warn
from .foreign import expect_known_parts
from .loading import read_safetensors, unpickle
from .replace import temporary_beside
from .run import Hints, Order, Run, memory_of, possible_parameters
from .state import Restored
from .tensors import Weights

OPTIMIZER = "optimizer.pt"
#: Accelerate names the files of the optimizer and of the scheduler with this suffix instead.
ACCELERATE_SUFFIX = ".bin"
SCALER = "scaler.pt"
PROGRESS = "trainer_state.json"
#: The file in which the folder keeps the user's metadata of a cubestep checkpoint.
METADATA = "cubestep_metadata.json"
#: The item of that metadata which tells a cubestep program where Trainer stopped.
GLOBAL_STEP = "global_step"
#: The file in which the folder keeps a checkpoint's average of the weights. Trainer has none.
AVERAGE = "cubestep_average.pt"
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
    if path.suffix == ".safetensors":
        return read_safetensors(path)[0]
    return dict(unpickle(path, trust=hints.trust_pickle))


def _optimizer_file(folder: Path) -> Path:
    trainers = folder / OPTIMIZER
    if trainers.is_file():
        return trainers
    accelerates = trainers.with_suffix(ACCELERATE_SUFFIX)
    # Under FSDP, Trainer writes a file of that name too, but with other weights' files.
    if not accelerates.is_file() or (folder / PROGRESS).exists():
        raise ValueError(
            f"{folder} has no {OPTIMIZER}: pass a Trainer's checkpoint-N folder, from a run "
            "without save_only_model, DeepSpeed or FSDP, or a folder of Accelerate's save_state"
        )
    if further := sorted(folder.glob("*_1.bin")) + sorted(folder.glob("*_1.safetensors")):
        raise ValueError(
            f"{further[0]} belongs to a second model, optimizer or scheduler: pass one "
            "optimizer's file in place of the folder, with --model FILE"
        )
    return accelerates


class TrainerFolder(Run):
    def __init__(self, folder: Path, hints: Hints) -> None:
        self.optimizer_file = _optimizer_file(folder)
        self.scheduler_file = self.optimizer_file.with_stem("scheduler")
        self.is_trainers = self.optimizer_file.name == OPTIMIZER
        if hints.model is not None or hints.average_key is not None:
            raise ValueError("--model and --average-key go with a file, and not with a folder")
        self.folder = folder
        self.hints = hints
        self.progress = _read_json(folder / PROGRESS)
        self.weights_name, self.weights_files = _weights_files(folder)
        weights: dict[str, torch.Tensor] = {}
        for name in self.weights_files:
            weights |= _read_weights(folder / name, hints)
        #: The names that the files have, which a tied weight keeps when it is written again.
        self.stored = set(weights)
        self.averages: Weights | None = self._read(folder / AVERAGE)
        super().__init__(
            optimizer=self._read(self.optimizer_file),
            weights=weights,
            scaler=self._read(folder / SCALER),
            metadata=_read_json(folder / METADATA),
            steps=self.progress.get(GLOBAL_STEP),
            # Trainer itself offers no Adam but AdamW.
            rule="adamw" if self.is_trainers else None,
        )
        if not (isinstance(self.optimizer, dict) and "param_groups" in self.optimizer):
            raise ValueError(f"{self.optimizer_file} is not an optimizer's state dict")
        expect_known_parts(self.optimizer, hints.ignore_keys)
        if self.steps is not None:
            self.metadata[GLOBAL_STEP] = str(self.steps)

    def _read(self, path: Path) -> Any:
        return unpickle(path, trust=self.hints.trust_pickle) if path.exists() else None

    def average(self, trained: Collection[str]) -> Average | None:
        return None if self.averages is None else Average(self.averages)

    def set_average(self, trained: Collection[str], values: Weights, count: int) -> None:
        if self.averages is None:
            warn(f"the folder had no average of the weights, so it is in the new file {AVERAGE}")
        self.averages = values

    def restart_average(self, trained: Collection[str], weights: Weights) -> None:
        self.averages = None

    def order(self, hints: Hints) -> Order:
        try:
            architecture = Architecture(self.folder)
            order = Order(self._take_names_of(architecture))
        except UnknownArchitecture as reason:
            return Order(possible_parameters(self.weights), unknown=str(reason))
        groups = self.optimizer["param_groups"]
        if not (architecture.is_of_installed_version() or hints.in_model_order):
            order.advice = f", or install transformers {architecture.written_by}, which wrote it"
        elif self.is_trainers and len(groups) == 2 and groups[1]["weight_decay"] == 0:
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
            self.weights = architecture.renamed_weights(self.weights)
        for name, own in aliases.items():
            first, *rest = (alias for alias in own if alias in self.weights)
            tensor = self.weights[first]
            if tensor.shape != architecture.model.get_parameter(name).shape:
                raise UnknownArchitecture(f"{name!r} does not have the shape of config.json")
            if not all(tensor.equal(self.weights[alias]) for alias in rest):
                raise UnknownArchitecture(f"config.json ties {own}, whose values differ")
            self.weights |= dict.fromkeys([name, *rest], tensor)
        return list(aliases)

    def save(self, restored: Restored, progress: Progress, out: Path) -> None:
        if out.exists() and not (out.is_dir() and not any(out.iterdir())):
            raise ValueError(f"{out} exists: pass a new folder to --out")
        if out.resolve().is_relative_to(self.folder.resolve()):
            raise ValueError(f"{out} is inside {self.folder}: pass a folder beside it to --out")
        out.parent.mkdir(parents=True, exist_ok=True)
        # Trainer resumes from the newest folder that it finds, so a partial one must not be seen.
        temporary = temporary_beside(out.resolve())
        try:
            stale = {*self.weights_files, f"{self.weights_name}.index.json", METADATA, AVERAGE}
            stale.add(self.optimizer_file.name)
            shutil.copytree(
                self.folder,
                temporary,
                ignore=lambda at, _: stale if Path(at) == self.folder else (),
                copy_function=shutil.copyfile,
            )
            self._fill(temporary, restored, progress)
            temporary.replace(out.resolve())
        finally:
            shutil.rmtree(temporary, ignore_errors=True)

    def _fill(self, folder: Path, restored: Restored, progress: Progress) -> None:
        torch.save(self.optimizer | restored.state_dict, folder / self.optimizer_file.name)
        self._save_weights(folder / self.weights_name)
        if self.averages is not None:
            torch.save(dict(self.averages), folder / AVERAGE)
        if scaler := restored.scaler_state(self.scaler):
            torch.save(scaler, folder / SCALER)
        metadata = dict(restored.metadata)
        if self.steps is not None:
            metadata.pop(GLOBAL_STEP, None)
        if metadata:
            (folder / METADATA).write_text(json.dumps(metadata, indent=2))

        saved = self._advanced(restored, progress)
        if (scheduler := saved.pop("scheduler")) is not None:
            torch.save(scheduler, folder / self.scheduler_file.name)
        if self.progress:
            text = json.dumps(self.progress | saved, indent=2, sort_keys=True)
            (folder / PROGRESS).write_text(text + "\n")

    def _advanced(self, restored: Restored, progress: Progress) -> dict[str, Any]:
        """The scheduler's state, and the counters of `trainer_state.json`, at the new step."""
        scheduler = self._read(self.scheduler_file)
        names = (GLOBAL_STEP, "epoch", "num_input_tokens_seen")
        saved = {name: self.progress[name] for name in names if self.progress.get(name)}
        saved["scheduler"] = scheduler
        rates = [group["lr"] for group in restored.state_dict["param_groups"]]
        counters = Counters(saved, (), lambda _: rates)
        old, new = progress.old, progress.new
        if self.steps is not None and old is not None and new is not None:
            # Trainer finds its place in the data by this count, which includes skipped steps.
            saved[GLOBAL_STEP] = new.loop
            if self.steps and "epoch" in saved:
                saved["epoch"] *= new.loop / self.steps
            counters.stale = [path for path in counters.stale if path not in (GLOBAL_STEP, "epoch")]
            # Trainer's scheduler stands still at a skipped step.
            if schedulers.is_scheduler(scheduler) and schedulers.can_move(scheduler):
                counters.set("scheduler", schedulers.position_of(scheduler) + new.taken - old.taken)
        counters.set_stated(self.hints.counters)
        counters.follow(progress)
        counters.name_the_rest(progress)
        return saved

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
        shutil.copymode(path.with_name(self.optimizer_file.name), path)
