"""All that `to-torch` writes is of one step: the weights, the state and the counters."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import save_file
from support import (
    Capture,
    assert_same,
    back,
    command,
    named,
    network,
    refusal_back,
    rewrite,
    snapshot,
    train,
    trained,
)
from torch import nn
from torch.optim import SGD, AdamW, lr_scheduler

from cubestep_torch import save


def test_weights_come_from_the_checkpoint_or_from_a_file(
    file: Path, path: Path, capsys: Capture
) -> None:
    model, optimizer = trained(named, nn.Sequential(network(), nn.BatchNorm1d(3)))
    torch.save(snapshot(model, optimizer), file)
    train(model, optimizer, range(3, 6))
    model(torch.rand(5, 4))
    save(model, optimizer, path, owned=False)
    assert "pass --weights FILE" in refusal_back(capsys, file, path)
    assert "weights of step 3" in refusal_back(capsys, file, path, "--weights", file)

    weights = file.with_name("weights")
    for write in (save_file, torch.save):
        write(model.state_dict(), weights)
        assert_same(back(file, path, "--weights", weights), snapshot(model, optimizer))
        assert capsys.readouterr().err == ""
    torch.save({k: v for k, v in model.state_dict().items() if k != "1.bias"}, weights)
    assert "no weights for ['1.bias']" in refusal_back(capsys, file, path, "--weights", weights)
    torch.save(model.state_dict() | {"1.bias": torch.ones(1)}, weights)
    assert "'1.bias' is [1]" in refusal_back(capsys, file, path, "--weights", weights)
    weights.write_bytes(b"NRUB" + bytes(20))
    assert "SafetensorsStore" in refusal_back(capsys, file, path, "--weights", weights)

    save(model, optimizer, path)
    assert "differs between" in refusal_back(capsys, file, path, "--weights", file)
    back(file, path)
    assert "['1.running_mean', '1.running_var'] stay" in capsys.readouterr().err


SCHEDULERS: dict[str, Callable[[Any], Any]] = {
    "step": lambda o: lr_scheduler.StepLR(o, 4),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 30),
    "cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=30),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2, T_mult=2),
    "chained": lambda o: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.9)]
    ),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o,
        [
            lr_scheduler.LinearLR(o),
            lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
            lr_scheduler.StepLR(o, 2),
        ],
        milestones=[4, 12],
    ),
}


@pytest.mark.parametrize("kind", SCHEDULERS)
@pytest.mark.parametrize(("old", "new"), [(1, 4), (2, 9), (5, 13), (13, 2)])
def test_a_scheduler_goes_on_from_the_checkpoints_step(
    kind: str, old: int, new: int, file: Path, path: Path, capsys: Capture
) -> None:
    model = network()
    optimizer = named(model)
    scheduler = SCHEDULERS[kind](optimizer)
    rates = []
    for step in range(1, 21):
        train(model, optimizer, [step])
        scheduler.step()
        rates.append(optimizer.param_groups[0]["lr"])
        if step == old:
            rest = {"scheduler": scheduler.state_dict(), "meta": {"iter": torch.tensor(step)}}
            torch.save(snapshot(model, optimizer) | rest, file)
        if step == new:
            save(model, optimizer, path)

    got = back(file, path)
    assert capsys.readouterr().err == ""
    assert_same(got["meta"], {"iter": torch.tensor(new)})
    optimizer = named(model)
    scheduler = SCHEDULERS[kind](optimizer)
    optimizer.load_state_dict(got["optimizer"])
    scheduler.load_state_dict(got["scheduler"])
    assert scheduler.get_last_lr() == [rates[new - 1]]
    for rate in rates[new:]:
        optimizer.step()
        scheduler.step()
        assert optimizer.param_groups[0]["lr"] == rate


def test_other_counters_are_named_until_they_are_set(
    file: Path, path: Path, capsys: Capture
) -> None:
    model, optimizer = trained(named)
    by_epoch = lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
    optimizer.step()
    by_epoch.step()
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer)
    for _ in range(4):
        plateau.step(1.0)
    rest = {"epoch": 1, "step": 6, "data": {"tokensSeen": 900}, "batch_size": 4}
    rest |= {"by_epoch": by_epoch.state_dict(), "plateau": plateau.state_dict()}
    torch.save(snapshot(model, optimizer) | rest | {"config": {"epochs": 9}}, file)
    save(model, optimizer, path)
    back(file, path)
    assert capsys.readouterr().err == ""

    train(model, optimizer, range(3, 9))
    save(model, optimizer, path)
    got = back(file, path)
    assert_same({key: got[key] for key in rest}, rest)
    stale = ["epoch", "step", "data.tokensSeen", "by_epoch.last_epoch", "plateau.last_epoch"]
    assert f"{stale} look like counters" in capsys.readouterr().err
    got = back(file, path, *(f"--set={name}=3" for name in stale))
    assert capsys.readouterr().err == ""
    assert (got["epoch"], got["by_epoch"]["last_epoch"], got["by_epoch"]["_step_count"]) == (
        3,
        3,
        4,
    )
    assert "--set epoc names neither" in refusal_back(capsys, file, path, "--set", "epoc=3")


def test_a_scheduler_takes_the_rates_of_its_own_optimizer(
    file: Path, path: Path, capsys: Capture
) -> None:
    def saved() -> dict[str, Any]:
        states = {"optimizers": optimizers, "schedulers": schedulers}
        parts = {key: [own.state_dict() for own in each] for key, each in states.items()}
        return {"model": model.state_dict()} | parts

    model = network()
    first, *rest = model.named_parameters()
    optimizers = [AdamW([first], lr=0.1), AdamW([{"params": rest, "name": "rest"}], lr=0.2)]
    schedulers = [lr_scheduler.ExponentialLR(optimizer, 0.9) for optimizer in optimizers]
    for step in range(5):
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            train(model, optimizer, [step])
            scheduler.step()
        if step == 1:
            torch.save(saved(), file)
    save(model, optimizers, path)
    assert_same(back(file, path, *(f"--optimizer-key=optimizers.{n}" for n in (0, 1))), saved())

    save(model, optimizers[0], path)
    got = back(file, path, "--optimizer-key=optimizers.0")
    assert [own["last_epoch"] for own in got["schedulers"]] == [5, 2]
    printed = capsys.readouterr().err
    assert "['schedulers.1.last_epoch'] look" in printed and "['optimizers.1'] stay" in printed


def test_nanogpts_count_goes_on_under_sgd(file: Path, path: Path, capsys: Capture) -> None:
    def two_steps_later(_: Any, entries: dict[str, torch.Tensor]) -> None:
        entries |= {key: own + 2 for key, own in entries.items() if key.endswith("/step")}

    model, optimizer = trained(lambda model: SGD(model.named_parameters(), momentum=0.9))
    rest = {"model_args": {}, "iter_num": 3, "best_val_loss": 1.0, "config": {}}
    torch.save(copy.deepcopy(snapshot(model, optimizer)) | rest, file)
    command("from-torch", file, path)
    rewrite(path, two_steps_later)
    assert back(file, path)["iter_num"] == 5

    # A live SGD does not know its steps.
    save(model, optimizer, path)
    assert "pass --steps N" in refusal_back(capsys, file, path)
    assert back(file, path, "--steps", 7)["iter_num"] == 7
    save(model, optimizer, path, steps=8)
    assert back(file, path)["iter_num"] == 8
