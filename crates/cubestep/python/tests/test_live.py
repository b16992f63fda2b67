"""`save` and `load`, with a live model and its optimizer."""

import copy
import os
import stat
from pathlib import Path
from typing import Any

import pytest
import torch
from support import (
    Make,
    adamw,
    assert_paired,
    assert_same,
    checksums,
    contents,
    holding,
    manifest_of,
    network,
    snapshot,
    train,
    trained,
)
from torch import nn
from torch.optim import SGD, Adam, AdamW

import cubestep_torch
from cubestep_torch import load, save
from cubestep_torch.rules import SETTINGS

OPTIMIZERS: dict[str, Make] = {
    "adamw": adamw,
    "named": lambda m: AdamW(m.named_parameters()),
    "fused": lambda m: AdamW(m.parameters(), fused=True),
    "adam": lambda m: Adam(m.parameters(), weight_decay=0.1, amsgrad=True, maximize=True),
    "tensors": lambda m: AdamW(
        m.parameters(), lr=torch.tensor(0.01), betas=(torch.tensor(0.8), torch.tensor(0.9))
    ),
    "sgd": lambda m: SGD(m.parameters(), lr=0.1),
    "momentum": lambda m: SGD(m.parameters(), lr=0.1, momentum=0.9, dampening=0.5),
    "nesterov": lambda m: SGD(m.parameters(), momentum=0.9, nesterov=True, fused=True),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_load_leaves_what_load_state_dict_leaves(kind: str, path: Path) -> None:
    model, optimizer = trained(OPTIMIZERS[kind])
    optimizer.param_groups[0] |= {"weight_decay": 0.25, "mine": {"a": (1, [2.5, None])}}
    save(model, optimizer, path)
    assert_paired(path, model, optimizer)

    ours, theirs = network(1), network(0)
    loaded, reference = OPTIMIZERS[kind](ours), OPTIMIZERS[kind](theirs)
    load(ours, loaded, path)
    theirs.load_state_dict(model.state_dict())
    reference.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_same(snapshot(ours, loaded), snapshot(theirs, reference))
    train(ours, loaded, range(3, 6))
    train(model, optimizer, range(3, 6))
    assert_same(snapshot(ours, loaded), snapshot(model, optimizer))


def test_a_group_can_be_added_after_a_load(path: Path) -> None:
    model, optimizer = trained()
    save(model, optimizer, path)
    load(model, optimizer, path)
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))]})
    assert "param_names" not in optimizer.param_groups[0]


def test_a_scheduler_resumes_on_a_new_optimizer(path: Path) -> None:
    model, optimizer = trained()
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    for step in range(3):
        train(model, optimizer, [step])
        scheduler.step()
    save(model, optimizer, path)
    assert manifest_of(path)["groups"][0]["settings"].keys() == set(SETTINGS)

    resumed = adamw(model)
    assert load(model, resumed, path) == {}
    torch.optim.lr_scheduler.OneCycleLR(resumed, 0.1, total_steps=10, last_epoch=3)
    scheduler.step()
    assert_same(resumed.state_dict(), optimizer.state_dict())


def test_a_rate_is_a_tensor_if_either_side_had_one(path: Path) -> None:
    for saved, fresh in [(0.5, torch.tensor(0.1)), (torch.tensor(0.5), 0.1)]:
        model = network()
        save(model, AdamW(model.parameters(), lr=saved), path)
        optimizer = AdamW(model.parameters(), lr=fresh)
        load(model, optimizer, path)
        assert_same(optimizer.param_groups[0]["lr"], torch.tensor(0.5))


@pytest.mark.parametrize("kind", ["fused", "nesterov"])
def test_state_takes_its_parameters_strides(kind: str, path: Path) -> None:
    def build() -> nn.Module:
        model = holding({"conv": (4, 3, 2, 2), "turned": (3, 5)})
        model.conv.data = model.conv.data.contiguous(memory_format=torch.channels_last)
        model.turned.data = model.turned.data.T
        return model

    model, optimizer = trained(OPTIMIZERS[kind], build())
    save(model, optimizer, path)
    assert_paired(path, model, optimizer)
    resumed = OPTIMIZERS[kind](other := build())
    load(other, resumed, path)
    train(model, optimizer, range(3, 8))
    train(other, resumed, range(3, 8))
    assert_same(snapshot(other, resumed), snapshot(model, optimizer))


def test_an_empty_group_need_not_be_in_both(path: Path) -> None:
    def groups(model: nn.Module, *empty: str) -> torch.optim.Optimizer:
        full = {"params": list(model.parameters()), "name": "all"}
        return AdamW([*({"params": [], "name": name} for name in empty), full])

    model, optimizer = trained(lambda model: groups(model, "default"))
    save(model, optimizer, path)
    resumed = groups(other := network(1), "spare")
    load(other, resumed, path)
    assert_paired(path, other, resumed)
    assert len(resumed.state) == 6


def wrapped_inside(model: Any) -> nn.Module:
    return nn.Sequential(torch.compile(model[0]), nn.DataParallel(model[1]), model[2])


@pytest.mark.parametrize(
    "wrap",
    [torch.compile, nn.DataParallel, lambda m: torch.compile(nn.DataParallel(m)), wrapped_inside],
)
def test_wrapped_and_plain_models_match(wrap: Any, path: Path) -> None:
    model, optimizer = trained()
    save(wrap(model), optimizer, path)
    assert_paired(path, model, optimizer)
    resumed = adamw(other := network(1))
    load(wrap(other), resumed, path)
    assert_same(snapshot(other, resumed), snapshot(model, optimizer))


def test_a_layer_that_is_called_module_keeps_its_name_and_its_state(path: Path) -> None:
    shapes = {"module.w": (2,), "w": (2,), "a.module.w": (2,), "a.w": (2,)}
    model, optimizer = trained(model=holding(shapes))
    save(nn.DataParallel(model), optimizer, path)
    assert_paired(path, model, optimizer)


def test_a_file_with_wrapped_names_loads_into_a_plain_model(path: Path) -> None:
    model, optimizer = trained(model=holding({"module._orig_mod.a.w": (2,), "other": (1,)}))
    save(model, optimizer, path)
    resumed = adamw(plain := holding({"a.w": (2,), "other": (1,)}))
    load(plain, resumed, path)
    assert_same(resumed.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize("shape", [(3, 5), (15,), (5, 3, 1), (4, 4)])
def test_another_shape_is_refused_and_changes_nothing(shape: Any, path: Path) -> None:
    save(*trained(model=holding({"first": (2,), "w": (5, 3)}, 1.0)), path)
    model, optimizer = trained(model=holding({"first": (2,), "w": shape}))
    before = copy.deepcopy(snapshot(model, optimizer))
    with pytest.raises(ValueError, match="'w' has"):
        load(model, optimizer, path)
    assert_same(snapshot(model, optimizer), before)


def test_state_of_another_shape_than_its_weights_is_not_written(path: Path) -> None:
    state = cubestep_torch.named_state(*trained(model=holding({"w": (5, 3)})))
    with pytest.raises(ValueError, match=r"exp_avg of 'w' is \[5, 3\], not \[3, 5\]"):
        cubestep_torch.write(state, {"w": torch.ones(3, 5)}, path)


@pytest.mark.parametrize(("kind", "rule"), [(Adam, "adam"), (AdamW, "adamw")])
def test_an_older_optimizer_is_known_by_its_class(kind: Any, rule: str, path: Path) -> None:
    model = network()
    optimizer = kind(model.parameters(), weight_decay=0.1)
    optimizer.param_groups[0].pop("decoupled_weight_decay", None)
    save(model, optimizer, path)
    assert manifest_of(path)["groups"][0]["rule"] == rule


@pytest.mark.parametrize("kind", ["ASGD", "LBFGS", "Rprop", "SparseAdam"])
def test_other_optimizers_are_refused_by_name(kind: str, path: Path) -> None:
    model = network()
    optimizer = getattr(torch.optim, kind)(model.named_parameters())
    with pytest.raises(ValueError, match=kind):
        save(model, optimizer, path)
    with pytest.raises(ValueError, match="none of PyTorch's AdamW, .*: its settings are"):
        cubestep_torch.write(optimizer.state_dict(), model.state_dict(), path)


def test_another_rule_is_refused(path: Path) -> None:
    save(*trained(), path)
    with pytest.raises(ValueError, match="group 'default' is adamw, not sgd"):
        load(*trained(OPTIMIZERS["sgd"]), path)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.bfloat16, torch.float16])
def test_other_types_come_back_exactly(dtype: torch.dtype, path: Path) -> None:
    def build() -> nn.Module:
        shapes = {"w": (2, 3), "scalar": (), "empty": (0, 2)}
        return nn.ParameterDict({k: torch.ones(shape, dtype=dtype) for k, shape in shapes.items()})

    def make(model: nn.Module) -> torch.optim.Optimizer:
        return AdamW(model.parameters(), lr=0.1, eps=1e-3)

    model, optimizer = trained(make, build())
    save(model, optimizer, path)
    resumed = make(other := build())
    load(other, resumed, path)
    assert_same(snapshot(other, resumed), snapshot(model, optimizer))


def test_a_sparse_momentum_buffer_is_saved_dense(path: Path) -> None:
    model = nn.Embedding(3, 2, sparse=True)
    optimizer = SGD(model.parameters(), momentum=0.9)
    model(torch.tensor([1, 1])).sum().backward()
    optimizer.step()
    save(model, optimizer, path)
    assert contents(path)[1]["weight/momentum_buffer"].tolist() == [0, 0, 2, 2, 0, 0]


@pytest.mark.parametrize("default", [torch.bfloat16, torch.float64])
def test_the_default_dtype_does_not_reach_the_file(default: torch.dtype, path: Path) -> None:
    model = network()
    model.get_parameter("0.bias").requires_grad_(False)
    torch.set_default_dtype(default)
    try:
        model, optimizer = trained(model=model)
        for state in optimizer.state.values():
            state["step"].fill_(1001)
        before = copy.deepcopy(optimizer.state_dict())
        save(model, optimizer, path)
        load(model, optimizer, path)
    finally:
        torch.set_default_dtype(torch.float32)
    assert {entry.dtype for entry in contents(path)[1].values()} == {torch.float32, torch.int64}
    assert_same(optimizer.state_dict(), before)


def test_what_is_rounded_or_left_out_is_named(path: Path) -> None:
    with pytest.warns(UserWarning, match="'w'.* are rounded from float64"):
        save(*trained(model=holding({"w": (2,)}).double()), path)
    model, optimizer = trained()
    optimizer.param_groups[0]["schedule"] = print
    with pytest.warns(UserWarning, match="'schedule' of group 'default' is left out"):
        save(model, optimizer, path)


def test_what_cubestep_would_refuse_is_not_written(path: Path) -> None:
    model: Any = network()
    first, rest = model[0].parameters(), model[1:].parameters()
    with pytest.raises(ValueError, match=r"several groups are called \['default'\]"):
        save(model, AdamW([{"params": first}, {"params": rest, "name": "default"}]), path)
    with pytest.raises(ValueError, match="parameter 0, of shape .7., is not the model's"):
        save(model, adamw(holding({"w": (7,)})), path)
    with pytest.raises(ValueError, match="lr is inf"):
        save(model, AdamW(model.parameters(), lr=float("inf")), path)
    with pytest.raises(ValueError, match="'0.weight' has no values"):
        save(model.to("meta"), adamw(model), path)
    model = nn.ParameterDict({"codes": nn.Parameter(torch.ones(2).long(), requires_grad=False)})
    with pytest.raises(ValueError, match="'codes' is torch.int64"):
        save(model, adamw(model), path)
    assert not list(path.parent.iterdir())


def test_the_scaler_and_the_metadata_are_carried(path: Path) -> None:
    model, optimizer = trained()
    scaler = torch.amp.GradScaler("cpu", init_scale=512.0, growth_interval=7)
    scaler.scale(torch.ones(1))
    scaler.step(optimizer)
    scaler.update()
    save(model, optimizer, path, scaler=scaler, metadata={"époque": "3"})
    assert manifest_of(path)["loss_scale"] == {"scale": 512.0, "clean_steps": 1}
    assert contents(path)[0]["user.époque"] == "3"

    resumed = torch.amp.GradScaler("cpu")
    assert load(model, optimizer, path, scaler=resumed) == {"époque": "3"}
    assert resumed.state_dict() == scaler.state_dict()
    save(model, optimizer, path, scaler=torch.amp.GradScaler("cpu", enabled=False))
    assert manifest_of(path)["loss_scale"] is None


def test_files_have_shapes_checksums_and_an_origin(path: Path) -> None:
    save(*trained(model=holding({"é": (5, 3), "z": (), "a/b": (1,)})), path, owned=False)
    metadata, entries = contents(path)
    assert (metadata["cubestep.version"], metadata["cubestep.origin"]) == ("1", "torch")
    assert metadata["cubestep.checksums"] == checksums(metadata, entries)
    described = [(tensor["shape"], tensor["holder"]) for tensor in manifest_of(path)["tensors"]]
    assert described == [([5, 3], "adopted"), ([], "adopted"), ([1], "adopted")]
    assert "z/weights" not in entries


def test_a_file_has_the_usual_permissions_and_a_link_is_followed(path: Path) -> None:
    link, before = path.with_name("link"), os.umask(0o027)
    link.symlink_to(path.name)
    try:
        save(*trained(), link)
    finally:
        os.umask(before)
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o664)
    save(*trained(), str(path))
    assert stat.S_IMODE(path.stat().st_mode) == 0o664


def test_a_failed_save_leaves_the_old_file(path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    def full(_: int) -> None:
        raise OSError("the disk is full")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="full"):
        save(*trained(), path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_the_released_functions_keep_their_arguments(path: Path) -> None:
    api, (model, optimizer) = cubestep_torch, trained()
    state, weights = api.named_state(model=model, optimizer=optimizer), model.state_dict()
    api.write(state_dict=state, weights=weights, path=path, owned=True)
    other = network(1).state_dict()
    result, loaded = api.read(path=path, template=state, weights=other)
    assert_same((result, loaded), (state, weights))
