"""Show that a run of Hugging Face's Trainer can move to cubestep halfway, and the other way round.

Trainer fine-tunes a small pretrained model for 20 steps, with weight decay, clipping, a warm-up and
a falling rate, and its gradients are recorded. Two more runs take those gradients: one has its last
10 steps in cubestep, and the other its first 10. Each move is one command of the converter.
It needs torch, transformers, accelerate and safetensors, and about 4 GB of temporary files.

Usage: python trainer_round_trip.py BACKEND COMMAND...    as in: cpu cargo xtask
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

HERE = Path(__file__).resolve().parent
# The converter lies beside this file in the bundle, and in the crate in a checkout.
sys.path += [str(HERE), str(HERE.parent / "crates/cubestep/python")]
import cubestep_torch  # noqa: E402

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOLERANCE = 1e-5


def examples():
    """Lines of a Python file, labelled by whether they are indented."""
    lines = [line for line in Path(tempfile.__file__).read_text().splitlines() if line.strip()]
    tokenize = AutoTokenizer.from_pretrained(MODEL)
    return [
        {**tokenize(line, padding="max_length", truncation=True, max_length=16)}
        | {"labels": int(line.startswith(" "))}
        for line in lines[:80]
    ]


def trainer_in(folder, callback):
    torch.manual_seed(0)
    # With no dropout, a resumed run's own gradients can be compared with the recorded ones.
    model = AutoModelForSequenceClassification.from_pretrained(
        MODEL, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    arguments = TrainingArguments(
        output_dir=str(folder),
        max_steps=20,
        warmup_steps=3,
        save_strategy="no",
        per_device_train_batch_size=4,
        learning_rate=1e-4,
        weight_decay=0.1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    return Trainer(model, arguments, train_dataset=examples(), callbacks=[callback])


class Record(TrainerCallback):
    """Keeps each step's gradients and the rate after it, and saves after steps 1 and 10."""

    def __init__(self, folder):
        self.folder, self.next_rates = folder, []

    def on_train_begin(self, args, state, control, model, optimizer, **_):
        cubestep_torch.save(model, optimizer, self.folder / "start")

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        grads = {name: parameter.grad for name, parameter in model.named_parameters()}
        save_file(grads, self.folder / f"grads-{state.global_step}")

    def on_step_end(self, args, state, control, optimizer, **_):
        self.next_rates.append(optimizer.param_groups[0]["lr"])
        control.should_save = state.global_step in (1, 10)


class Replay(TrainerCallback):
    """Puts the recorded gradients in place of Trainer's own, and measures how far those were."""

    def __init__(self, folder):
        self.folder, self.distances = folder, []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        recorded = load_file(self.folder / f"grads-{state.global_step}")
        pairs = [(parameter.grad, recorded[name]) for name, parameter in model.named_parameters()]
        distance = torch.stack([(own - want).norm() for own, want in pairs]).norm()
        self.distances.append(distance / torch.stack([want.norm() for _, want in pairs]).norm())
        for own, want in pairs:
            own.copy_(want)


def convert(*args):
    subprocess.run([sys.executable, *cubestep_torch.__path__, *args], check=True)


def in_cubestep(checkpoint, steps, record):
    backend, *command = sys.argv[1:]
    for step in steps:
        files = [checkpoint, record.folder / f"grads-{step}"]
        flags = ["--next-lr", repr(record.next_rates[step]), "--backend", backend]
        subprocess.run([*command, "example", "continue_torch", *files, *flags], check=True)


def arrays_of(trainer):
    """Every weight and moment, by its key in a checkpoint."""
    arrays = {}
    for name, parameter in trainer.model.named_parameters():
        state = trainer.optimizer.state[parameter] | {"weights": parameter.detach()}
        arrays |= {f"{name}/{array}": values.flatten() for array, values in state.items()}
    return arrays


def largest_error(got, want):
    """Over all weights, moments and step counts, as a share of the largest magnitude in each."""
    assert got.keys() == want.keys()
    errors = [(got[key] - want[key]).abs().max() / want[key].abs().max() for key in want]
    return torch.stack(errors).max().item()


def main():
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        straight = trainer_in(folder, record := Record(folder))
        straight.train()

        convert("from-torch", folder / "checkpoint-10", folder / "moved")
        in_cubestep(folder / "moved", range(10, 20), record)

        # The folder of step 1 gives the converter the files that cubestep knows nothing of.
        in_cubestep(folder / "start", range(10), record)
        convert("to-torch", folder / "checkpoint-1", folder / "start", "--out", folder / "back")
        resumed = trainer_in(folder / "resumed", replay := Replay(folder))
        resumed.train(resume_from_checkpoint=str(folder / "back"))
        assert len(replay.distances) == 10

        want = arrays_of(straight)
        errors = {
            "Trainer, then cubestep": largest_error(load_file(folder / "moved"), want),
            "cubestep, then Trainer": largest_error(arrays_of(resumed), want),
        }
    for order, error in errors.items():
        print(f"{order}: {error:.1e}")
    # Another batch or other weights would give a distance near 1.
    distance = torch.stack(replay.distances).max().item()
    print(f"The resumed Trainer's own gradients, against the recorded ones: {distance:.1e}")
    assert all(error <= TOLERANCE for error in errors.values()) and distance < 1e-3


if __name__ == "__main__":
    main()
