"""Runs that move to the Rust library and back. `CUBESTEP_EXAMPLES` is its examples' folder."""

import copy
import os
import subprocess
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import (
    Make,
    back,
    command,
    holding,
    manifest_of,
    named,
    set_gradients,
    snapshot,
    train,
    trained,
)
from torch import nn
from torch.optim import SGD, Adam, AdamW

from cubestep_torch import load, save

EXAMPLES = os.environ.get("CUBESTEP_EXAMPLES", "")
pytestmark = pytest.mark.skipif(not EXAMPLES, reason="CUBESTEP_EXAMPLES is not set")


def step_in_cubestep(model: nn.Module, path: Path, *flags: str, scale: float = 1.0) -> str:
    """One step on the model's gradients. It returns the example's error, if there is one."""
    grads = {name: p.grad * scale for name, p in model.named_parameters() if p.grad is not None}
    real = {k: torch.view_as_real(v) if v.is_complex() else v for k, v in grads.items()}
    save_file({k: v.contiguous() for k, v in real.items()}, file := path.with_name("grads"))
    arguments = [f"{EXAMPLES}/continue_torch", "--backend=cpu", str(path), str(file), *flags]
    done = subprocess.run(arguments, capture_output=True, text=True)
    return f"status {done.returncode}: {done.stderr}" if done.returncode else ""


def build() -> nn.Module:
    model: Any = holding({"conv": (4, 3, 2, 2), "é": (5,), "frozen": (2,), "late": (3,)})
    model.conv.data = model.conv.data.contiguous(memory_format=torch.channels_last)
    model.complex = nn.Parameter(torch.full((3,), 1 + 2j))
    model.frozen.requires_grad_(False)
    model.late.requires_grad_(False)
    built: nn.Module = model
    return built


def named_groups(model: nn.Module) -> list[dict[str, Any]]:
    first, *rest = model.parameters()
    return [{"params": [first], "name": "one", "lr": 0.05}, {"params": rest, "name": "two"}]


OPTIMIZERS: dict[str, Make] = {
    "adamw": lambda m: AdamW(named_groups(m), lr=torch.tensor(0.01), weight_decay=0.1),
    "adam": lambda m: Adam(m.parameters(), lr=0.01, weight_decay=0.1, amsgrad=True, maximize=True),
    "sgd": lambda m: SGD(m.parameters(), lr=0.1, weight_decay=0.1),
    "momentum": lambda m: SGD(named_groups(m), lr=0.1, momentum=0.9, dampening=0.5),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_steps_in_cubestep_continue_a_run(kind: str, path: Path) -> None:
    model, optimizer = trained(OPTIMIZERS[kind], build())
    optimizer.param_groups[0]["initial_lr"] = 0.5
    save(model, optimizer, path, metadata={"époque": "3"})
    # This parameter takes its first step in cubestep.
    model.get_parameter("late").requires_grad_(True)
    for step in (3, 4):
        train(model, optimizer, [step])
        assert step_in_cubestep(model, path) == ""

    resumed = OPTIMIZERS[kind](other := build())
    assert load(other, resumed, path) == {"époque": "3"}
    got, want = snapshot(other, resumed), snapshot(model, optimizer)
    assert got["optimizer"].pop("param_groups") == want["optimizer"].pop("param_groups")
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-6)


FURTHER: dict[str, Make] = {
    "rmsprop": lambda m: torch.optim.RMSprop(m.parameters(), momentum=0.5, centered=True),
    "adagrad": lambda m: torch.optim.Adagrad(m.parameters(), initial_accumulator_value=0.5),
    "adadelta": lambda m: torch.optim.Adadelta(m.parameters()),
    "adamax": lambda m: torch.optim.Adamax(m.parameters()),
    "nadam": lambda m: torch.optim.NAdam(m.parameters()),
    "radam": lambda m: torch.optim.RAdam(m.parameters()),
    "adafactor": lambda m: torch.optim.Adafactor(m.parameters()),
    "muon": lambda m: torch.optim.Muon(m.parameters(), lr=0.02),
}


@pytest.mark.parametrize("kind", FURTHER)
def test_a_step_in_cubestep_continues_each_further_rule(kind: str, path: Path) -> None:
    shapes = {"wide": (4, 9), "tall": (7, 3)}
    model, optimizer = trained(FURTHER[kind], holding(shapes))
    save(model, optimizer, path)
    train(model, optimizer, [3])
    assert step_in_cubestep(model, path) == ""

    load(other := holding(shapes), resumed := FURTHER[kind](other), path)
    # PyTorch's Muon iterates in bf16.
    tolerance = 1e-3 if kind == "muon" else 1e-6
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=1e-5, atol=tolerance)
    got, want = resumed.state_dict()["state"], optimizer.state_dict()["state"]
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-6)


def test_cubestep_takes_the_loss_scale(path: Path) -> None:
    model, optimizer = trained()
    scaler = torch.amp.GradScaler("cpu", init_scale=512.0)
    save(model, optimizer, path, scaler=scaler)
    train(model, optimizer, [3])
    want = copy.deepcopy(optimizer.state_dict()["state"])
    assert step_in_cubestep(model, path, "--scaled", scale=512.0) == ""
    assert manifest_of(path)["loss_scale"] == {"scale": 512.0, "clean_steps": 1}
    load(model, optimizer, path)
    torch.testing.assert_close(optimizer.state_dict()["state"], want, rtol=1e-5, atol=1e-6)


def test_a_file_that_cubestep_stepped_resumes_at_its_step(file: Path, path: Path) -> None:
    model, optimizer = trained(named)
    torch.save(snapshot(model, optimizer) | {"step": 3}, file)
    command("from-torch", file, path)
    train(model, optimizer, [3])
    assert step_in_cubestep(model, path) == ""
    got = back(file, path)
    assert got["step"] == 4
    torch.testing.assert_close(got["model"], model.state_dict(), rtol=1e-5, atol=1e-6)


def test_cubestep_checks_the_converters_checksums(path: Path) -> None:
    model, optimizer = trained()
    save(model, optimizer, path)
    set_gradients(model, 3)
    whole = path.read_bytes()
    path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    assert 'tensor "2.bias" is damaged' in step_in_cubestep(model, path)
    path.write_bytes(whole.replace(b'"torch"', b'"other"'))
    assert "metadata is damaged" in step_in_cubestep(model, path)


def test_a_run_goes_to_candle_and_back(tmp_path: Path) -> None:
    def train_on(model: nn.Module, optimizer: AdamW, steps: int) -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.eye(5)).square().sum().backward()
            optimizer.step()

    model = nn.Linear(5, 3)
    optimizer = AdamW(model.parameters(), lr=0.01, betas=(0.8, 0.9))
    train_on(model, optimizer, 2)
    save_file(model.state_dict(), tmp_path / "weights")
    save(model, optimizer, tmp_path / "state", owned=False)
    example = f"{EXAMPLES}/candle_continue_torch"
    subprocess.run([example, tmp_path / "weights", tmp_path / "state"], check=True)

    back = nn.Linear(5, 3)
    resumed = AdamW(back.parameters())
    back.load_state_dict(load_file(tmp_path / "weights"))
    load(back, resumed, tmp_path / "state")
    train_on(back, resumed, 2)
    train_on(model, optimizer, 5)
    torch.testing.assert_close(back.state_dict(), model.state_dict(), rtol=0, atol=1e-6)
