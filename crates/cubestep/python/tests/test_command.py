"""The command, on files of `torch.save`."""

import argparse
import itertools
import random
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest
import torch
from support import (
    Capture,
    adamw,
    assert_paired,
    assert_same,
    back,
    command,
    contents,
    holding,
    manifest_of,
    named,
    network,
    refusal,
    snapshot,
    train,
    trained,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.optim import SGD, AdamW

import cubestep_torch
from cubestep_torch import pairing


def test_the_script_needs_neither_numpy_nor_transformers(file: Path, path: Path) -> None:
    model, optimizer = trained(named)
    torch.save(snapshot(model, optimizer), file)
    for name in ("numpy", "transformers"):
        file.with_name(f"{name}.py").write_text("raise ModuleNotFoundError('it is hidden')")
    script = [sys.executable, *cubestep_torch.__path__, "from-torch", str(file), str(path)]
    subprocess.run(script, check=True, cwd=file.parent, env={"PYTHONPATH": str(file.parent)})
    assert_paired(path, model, optimizer)


def test_the_tutorials_file_goes_there_and_back(file: Path, path: Path) -> None:
    def saved() -> dict[str, Any]:
        states = {"model_state_dict": model, "optimizer_state_dict": optimizer}
        return {"epoch": 5} | {key: own.state_dict() for key, own in states.items()}

    model: nn.Module = nn.Sequential(nn.Conv2d(3, 6, 2), nn.Linear(5, 4))
    model = model.to(memory_format=torch.channels_last)
    model, optimizer = trained(lambda model: SGD(model.parameters(), momentum=0.9), model)
    before = saved()
    before["model_state_dict"] = {k: v.contiguous() for k, v in model.state_dict().items()}
    torch.save(before, file)
    command("from-torch", file, path)
    assert_paired(path, model, optimizer)

    train(model, optimizer, range(3, 5))
    cubestep_torch.save(model, optimizer, path)
    got = back(file, path)
    assert got["epoch"] == 5
    assert_same(got["optimizer_state_dict"], optimizer.state_dict())
    torch.testing.assert_close(got["model_state_dict"], model.state_dict(), rtol=0, atol=0)


def test_equal_shapes_are_not_paired_unasked(file: Path, path: Path, capsys: Capture) -> None:
    def swapped(model: Any) -> torch.optim.Optimizer:
        return AdamW([p for index in (1, 0, 2) for p in model[index].parameters()])

    model, optimizer = trained(swapped)
    torch.save(snapshot(model, optimizer), file)
    line = refusal(capsys, "from-torch", file, path)
    assert "--in-model-order" in line and "--names" in line and not path.exists()

    names = file.with_name("names.txt")
    names.write_text("\n".join(cubestep_torch.parameter_names(model, optimizer)))
    command("from-torch", file, path, "--names", names)
    assert_paired(path, model, optimizer)
    for text, message in [("0.bias", "needs 6"), ("0.bias\n" * 6, "more than once")]:
        names.write_text(text)
        assert message in refusal(capsys, "from-torch", file, path, "--names", names)


def test_the_models_order_passes_over_buffers_and_ties(file: Path, path: Path) -> None:
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    model[3].requires_grad_(False)
    torch.save(snapshot(*(pair := trained(model=model))), file)
    command("from-torch", file, path, "--in-model-order")
    assert_paired(path, *pair)


def test_a_frozen_layer_must_be_named(file: Path, path: Path, capsys: Capture) -> None:
    model, optimizer = trained(lambda model: AdamW(list(model.parameters())[2:]))
    torch.save(snapshot(model, optimizer), file)
    start = ("from-torch", file, path, "--in-model-order")
    assert "'0.weight' or '1.weight': pass --frozen" in refusal(capsys, *start)
    assert "matches no weight" in refusal(capsys, *start, "--frozen", "9.*")
    command(*start, "--frozen", "0.*")
    assert_paired(path, model, optimizer)


def test_an_order_is_accepted_only_if_no_other_fits() -> None:
    generator, accepted = random.Random(0), 0
    for _ in range(1000):
        shapes = {name: torch.Size([generator.randrange(3)]) for name in "abcde"}
        groups = {name: generator.choice([0, 0, 1, 1, None]) for name in shapes}
        truth = [[name for name in shapes if groups[name] == index] for index in (0, 1)]
        slots = [[shapes[n] if generator.random() < 0.9 else None for n in own] for own in truth]
        fitting = [
            choice
            for choice in itertools.product(
                *(itertools.combinations(shapes, len(o)) for o in truth)
            )
            if not set(choice[0]) & set(choice[1])
            and all(
                slot in (None, shapes[name])
                for slot, name in zip(slots[0] + slots[1], choice[0] + choice[1], strict=True)
            )
        ]
        try:
            names = pairing.in_order(slots, [list(shapes)] * 2, shapes)
        except pairing.Ambiguous:
            continue
        assert len(fitting) == 1 and names == truth[0] + truth[1]
        accepted += 1
    assert accepted > 100


def test_nanogpts_file_goes_there_and_back(file: Path, path: Path) -> None:
    model = nn.Sequential(nn.Embedding(9, 4), network(), nn.LayerNorm(4), nn.Linear(4, 9, False))
    model[3].weight = model[0].weight
    groups = [
        [p for p in model.parameters() if (p.ndim >= 2) == decays] for decays in (True, False)
    ]
    optimizer = AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0}])
    train(model, optimizer)
    compiled: Any = torch.compile(model)
    rest = {"model_args": {}, "iter_num": 3, "best_val_loss": torch.tensor(1.0), "config": {}}
    torch.save(snapshot(compiled, optimizer) | rest, file)
    command("from-torch", file, path, "--groups", "decay,no_decay")
    assert_paired(path, model, optimizer)
    assert [group["name"] for group in manifest_of(path)["groups"]] == ["decay", "no_decay"]

    train(model, optimizer, range(3, 5))
    cubestep_torch.save(model, optimizer, path)
    assert_same(back(file, path), snapshot(compiled, optimizer) | rest | {"iter_num": 5})


def test_a_wrapped_optimizer_matches_plain_weights(file: Path, path: Path) -> None:
    model, optimizer = trained(lambda model: named(nn.DataParallel(model)))
    torch.save(snapshot(model, optimizer), file)
    command("from-torch", file, path)
    assert_paired(path, model, optimizer)


def test_a_tie_that_the_file_lost_must_be_named(file: Path, path: Path, capsys: Capture) -> None:
    model: Any = network()
    model[1].weight = model[0].weight
    model, optimizer = trained(named, model)
    copies = {key: value.clone() for key, value in model.state_dict().items()}
    torch.save({"model": copies, "optimizer": optimizer.state_dict()}, file)
    train(model, optimizer, range(3, 5))
    cubestep_torch.save(model, optimizer, path)
    assert "--tied 1.weight=0.weight" in refusal(capsys, "to-torch", file, path, "--out", file)
    assert_same(back(file, path, "--tied", "1.weight=0.weight"), snapshot(model, optimizer))
    assert_same(back(file, path, "--frozen", "1.weight")["model"]["1.weight"], copies["1.weight"])


@pytest.mark.parametrize(
    ("order", "flags", "rule"),
    [
        (("maximize", "foreach"), ("--rule", "adam"), "adam"),
        (("foreach", "maximize"), (), "adamw"),
        ((), ("--rule", "adamw"), "adamw"),
    ],
)
def test_the_rule_of_an_older_state(
    order: Any, flags: Any, rule: str, file: Path, path: Path, capsys: Capture
) -> None:
    saved = snapshot(*trained(model=holding({"w": (2,)})))
    (group,) = saved["optimizer"]["param_groups"]
    keys = ("lr", "betas", "eps", "weight_decay", "amsgrad", *order, "params")
    saved["optimizer"]["param_groups"] = [{key: group[key] for key in keys}]
    saved["optimizer"]["state"][0]["step"] = 3
    torch.save(saved, file)
    if flags:
        assert "--rule adam or --rule adamw" in refusal(capsys, "from-torch", file, path)
    command("from-torch", file, path, *flags)
    assert manifest_of(path)["groups"][0]["rule"] == rule
    assert "decoupled_weight_decay" not in back(file, path, *flags)["optimizer"]["param_groups"][0]


class Touches:
    """Unpickling it makes a file."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __reduce__(self) -> Any:
        return Path.touch, (self.path,)


def test_objects_are_unpickled_only_on_request(file: Path, path: Path, capsys: Capture) -> None:
    mark = file.with_name("mark")
    torch.save(snapshot(*trained(named)) | {"args": argparse.Namespace(a=Touches(mark))}, file)
    assert "--trust-pickle" in refusal(capsys, "from-torch", file, path)
    assert not mark.exists()
    command("from-torch", file, path, "--trust-pickle")
    assert mark.exists() and path.exists()


@pytest.mark.parametrize("version", ["2.6.0", "2.9.1+cpu", "2.10.0a0+git1"])
def test_a_torch_whose_loader_runs_code_opens_only_trusted_files(
    version: str, file: Path, path: Path, capsys: Capture, monkeypatch: pytest.MonkeyPatch
) -> None:
    torch.save(snapshot(*trained(named)), file)
    monkeypatch.setattr(torch, "__version__", version)
    assert "install torch 2.10" in refusal(capsys, "from-torch", file, path)
    command("from-torch", file, path, "--trust-pickle")


def test_a_file_of_the_oldest_format_names_its_flag(
    file: Path, path: Path, capsys: Capture
) -> None:
    pair = trained(named)
    torch.save(snapshot(*pair), file, _use_new_zipfile_serialization=False, pickle_protocol=4)
    assert "--trust-pickle" in refusal(capsys, "from-torch", file, path)
    command("from-torch", file, path, "--trust-pickle")
    assert_paired(path, *pair)


def test_state_that_is_keyed_by_name_goes_there_and_back(file: Path, path: Path) -> None:
    def saved() -> dict[str, Any]:
        weights, state = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": state}

    model, optimizer = trained()
    torch.save(saved(), file)
    command("from-torch", file, path)
    assert_paired(path, model, optimizer)
    train(model, optimizer, range(3, 5))
    cubestep_torch.save(model, optimizer, path)
    assert_same(back(file, path), saved())


def test_a_model_and_an_optimizer_may_be_in_two_files(file: Path, path: Path) -> None:
    model, optimizer = trained()
    torch.save(model.state_dict(), weights := file.with_name("model.pt"))
    torch.save(optimizer.state_dict(), file)
    flags = ("--model", weights, "--in-model-order")
    command("from-torch", file, path, *flags)
    assert_paired(path, model, optimizer)
    train(model, optimizer, range(3, 5))
    cubestep_torch.save(model, optimizer, path)
    assert_same(back(file, path, *flags), snapshot(model, optimizer))


def test_several_candidates_need_a_key(file: Path, path: Path, capsys: Capture) -> None:
    pair, other = trained(named), trained(named, network(1))
    optimizers = [other[1].state_dict(), pair[1].state_dict()]
    torch.save({"ema": other[0].state_dict(), "net": pair[0].state_dict(), "all": optimizers}, file)
    assert "--optimizer-key" in refusal(capsys, "from-torch", file, path)
    assert "--model-key" in refusal(capsys, "from-torch", file, path, "--optimizer-key", "all.1")
    command("from-torch", file, path, "--optimizer-key", "all.1", "--model-key", "net")
    assert_paired(path, *pair)


def test_other_files_get_one_line(file: Path, path: Path, capsys: Capture) -> None:
    assert "No such file" in refusal(capsys, "from-torch", file, path)
    assert "no optimizer.pt" in refusal(capsys, "from-torch", file.parent, path)
    file.write_text("some text")
    assert "cannot be read" in refusal(capsys, "from-torch", file, path)
    assert "would replace" in refusal(capsys, "from-torch", file, file)
    for content in (network().state_dict(), adamw(network()).state_dict(), [1]):
        torch.save(content, file)
        assert "no optimizer state" in refusal(capsys, "from-torch", file, path)


def test_the_scaler_and_the_metadata_are_carried(file: Path, path: Path) -> None:
    model, optimizer = trained(named)
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    torch.save(snapshot(model, optimizer) | {"amp": scaler.state_dict()}, file)
    command("from-torch", file, path, "--metadata", "a=b=c", "--adopted")
    assert manifest_of(path)["loss_scale"] == {"scale": 8.0, "clean_steps": 0}
    assert "0.bias/weights" not in contents(path)[1]

    torch.save(snapshot(model, optimizer) | {"amp": scaler.state_dict() | {"scale": 1.0}}, file)
    assert back(file, path, "--weights", file)["amp"] == scaler.state_dict()
    command("from-torch", file.with_name("out.pt"), path)
    assert contents(path)[0]["user.a"] == "b=c"
