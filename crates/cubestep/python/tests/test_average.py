"""The average of the weights, which travels both ways and is never taken for the weights."""

import copy
from pathlib import Path
from typing import Any

import pytest
import torch
from support import (
    SAMPLES,
    Capture,
    assert_paired,
    assert_same,
    back,
    command,
    contents,
    manifest_of,
    named,
    network,
    refusal,
    refusal_back,
    rewrite,
    snapshot,
    train,
    trained,
)
from torch import nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from cubestep_torch import load, save

Averaging = tuple[nn.Module, Optimizer, Any]


def started(seed: int = 0) -> Averaging:
    """This average weighs all updates equally, so its next value depends on their count."""
    model = nn.Sequential(network(seed), nn.BatchNorm1d(3))
    return model, named(model), AveragedModel(model, use_buffers=False)


def go_on(run: Averaging, steps: range) -> Averaging:
    model, optimizer, average = run
    for step in steps:
        train(model, optimizer, [step])
        if step >= 2:
            average.update_parameters(model)
    return run


def saved(run: Averaging, key: str = "model_ema") -> dict[str, Any]:
    return snapshot(*run[:2]) | {key: run[2].state_dict()}


def assert_holds(path: Path, array: str, weights: dict[str, torch.Tensor]) -> None:
    entries = contents(path)[1]
    for name, values in weights.items():
        assert_same(entries[f"{name}/{array}"], values.detach().flatten())


def test_an_average_takes_what_it_owes_for_steps_with_no_gradient(path: Path) -> None:
    def with_idle_steps(manifest: Any, _: object) -> None:
        clock = {"steps": 9, "owed": 0.5, "idle_steps": 2, "rate": 0.5}
        manifest["tensors"][0]["average"] = clock

    model, optimizer, average = go_on(started(), range(6))
    save(model, optimizer, path, average=average)
    rewrite(path, with_idle_steps)
    new_model, new_optimizer, new_average = started(1)
    load(new_model, new_optimizer, path, average=new_average)
    name = manifest_of(path)["tensors"][0]["name"]
    want = 0.125 * average.module.get_parameter(name) + 0.875 * model.get_parameter(name)
    torch.testing.assert_close(new_average.module.get_parameter(name), want)


def test_a_live_average_goes_on_with_the_same_bits(path: Path) -> None:
    first = go_on(started(), range(5))
    save(*first[:2], path, average=first[2])
    second = started(1)
    load(*second[:2], path, average=second[2])
    assert_same(saved(go_on(second, range(5, 8))), saved(go_on(first, range(5, 8))))
    with pytest.raises(ValueError, match="the model itself"):
        load(*second[:2], path, average=second[0])


def test_an_average_of_zero_is_told_from_none(path: Path) -> None:
    model, optimizer, average = go_on(started(), range(1))
    save(model, optimizer, path, average=average)
    assert "1.bias/average_weights" not in contents(path)[1]

    zeros = copy.deepcopy(model).requires_grad_(False)
    zeros.get_parameter("1.weight").zero_()
    save(model, optimizer, path, average=zeros)
    load(model, optimizer, path, average=average)
    assert average.module[1].weight.tolist() == [0, 0, 0]
    assert average.n_averaged == 1


@pytest.mark.parametrize("key", ["model_ema", "state_dict_ema", "second"])
def test_a_files_average_goes_there_and_back(key: str, file: Path, path: Path) -> None:
    run = go_on(started(), range(4))
    torch.save(saved(run, key), file)
    command("from-torch", file, path)
    assert_paired(path, *run[:2])
    assert_holds(path, "average_weights", dict(run[2].module.named_parameters()))
    go_on(run, range(4, 7))
    save(*run[:2], path, average=run[2])
    assert_same(back(file, path), saved(run, key))


def test_timms_average_is_converted(file: Path, path: Path) -> None:
    timms = torch.load(SAMPLES / "timm_sgdw.pt")
    parameters = [(name, nn.Parameter(own)) for name, own in timms["state_dict"].items()]
    torch.save(timms | {"optimizer": torch.optim.SGD(parameters).state_dict()}, file)
    command("from-torch", file, path)
    assert_holds(path, "weights", timms["state_dict"])
    assert_holds(path, "average_weights", timms["state_dict_ema"])


@pytest.mark.parametrize(("steps", "epoch"), [(20, 2), (5, 0)])
def test_lightnings_run_goes_there_and_back(
    steps: int, epoch: int, file: Path, path: Path, capsys: Capture
) -> None:
    def later(_: Any, entries: dict[str, torch.Tensor]) -> None:
        for key, values in entries.items():
            values += {"step": steps, "weights": 1, "average_weights": 2}.get(key.split("/")[1], 0)

    old = torch.load(SAMPLES / "lightning_ema.ckpt")
    torch.save(old, file)
    start = ("from-torch", file, path, "--in-model-order")
    assert "['current_model_state']" in refusal(capsys, *start, "--model-key", "state_dict")
    command(*start)
    assert_holds(path, "weights", old["current_model_state"])
    assert_holds(path, "average_weights", old["state_dict"])

    rewrite(path, later)
    got = back(file, path, "--in-model-order")
    for key, change in [("current_model_state", 1), ("state_dict", 2)]:
        assert_same(got[key], {name: values + change for name, values in old[key].items()})
    fit = got["loops"]["fit_loop"]
    optimizer = fit["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]
    assert optimizer["step"]["total"]["completed"] == got["global_step"] == 10 + steps
    assert got["callbacks"]["EMAWeightAveraging"]["latest_update_step"] == 10 + steps
    assert got["averaging_state"]["n_averaged"] == 10 + steps
    assert got["epoch"] == fit["epoch_progress"]["current"]["completed"] == epoch
    assert ("['epoch'] look like counters" in capsys.readouterr().err) == (epoch == 0)


def test_an_old_average_is_not_kept_beside_new_weights(
    file: Path, path: Path, capsys: Capture
) -> None:
    run = go_on(started(), range(4))
    torch.save(saved(run), file)
    command("from-torch", file, path, "--no-average")
    assert "1.bias/average_weights" not in contents(path)[1]
    save(*go_on(run, range(4, 7))[:2], path)
    assert "pass --no-average" in refusal_back(capsys, file, path)
    assert_same(back(file, path, "--no-average")["model_ema"], AveragedModel(run[0]).state_dict())


def test_an_average_with_no_place_gets_one(file: Path, path: Path) -> None:
    run = go_on(started(), range(4))
    torch.save(snapshot(*run[:2]), file)
    save(*run[:2], path, average=run[2])
    assert_same(back(file, path)["cubestep_average"], run[2].module.state_dict())
    assert_same(back(file, path, "--no-average"), snapshot(*run[:2]))


def test_a_second_model_of_another_name_is_named(file: Path, path: Path, capsys: Capture) -> None:
    model, optimizer = trained(named)
    teacher = network(1).state_dict()
    torch.save(snapshot(model, optimizer) | {"teacher": teacher}, file)
    command("from-torch", file, path, "--average-key", "teacher")
    assert_holds(path, "average_weights", teacher)
    train(model, optimizer)
    save(model, optimizer, path)
    back(file, path)
    assert "['teacher'] stay as they were" in capsys.readouterr().err


def test_an_average_that_cannot_be_paired_is_refused(
    file: Path, path: Path, capsys: Capture
) -> None:
    model, optimizer = trained(named)
    weights = model.state_dict()
    inner = weights | {f"model_ema.{key}": own.clone() for key, own in weights.items()}
    cases = [
        ({"ema": {"decay": 0.9, "shadow_params": list(weights.values())}}, "'ema.shadow_params'"),
        ({"ema": dict(weights), "swa": dict(weights)}, "--average-key with one of ['ema', 'swa']"),
        ({"model": inner}, "['model_ema']"),
    ]
    for rest, message in cases:
        torch.save(snapshot(model, optimizer) | rest, file)
        assert message in refusal(capsys, "from-torch", file, path)
        command("from-torch", file, path, "--no-average")
    torch.save({"ema": weights, "optimizer": optimizer.state_dict()}, file)
    assert "'ema' seems to be an average" in refusal(capsys, "from-torch", file, path)
