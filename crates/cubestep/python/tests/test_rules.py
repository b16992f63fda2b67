"""The rules beyond Adam and SGD, several optimizers at once, and the average of the weights."""

import copy
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import save_file
from support import (
    Capture,
    assert_same,
    checksums,
    command,
    contents,
    holding,
    manifest_of,
    network,
    refusal,
    rewrite,
    set_gradients,
    snapshot,
    train,
    trained,
)
from torch import nn, optim
from torch.optim import Optimizer

import cubestep_torch
from cubestep_torch import load, save

COMMON = {"lr": 0.02, "weight_decay": 0.1, "maximize": True}
BETAS = COMMON | {"betas": (0.8, 0.9), "eps": 1e-3}
#: For each class, a value other than the default for every setting that a checkpoint has.
SETTINGS: dict[str, dict[str, Any]] = {
    "RMSprop": COMMON | {"alpha": 0.9, "eps": 1e-3, "momentum": 0.5, "centered": True},
    "Adagrad": COMMON | {"lr_decay": 0.1, "initial_accumulator_value": 0.25, "eps": 1e-3},
    "Adadelta": COMMON | {"rho": 0.8, "eps": 1e-3},
    "Adamax": BETAS,
    "NAdam": BETAS | {"momentum_decay": 0.01, "decoupled_weight_decay": True},
    "RAdam": BETAS | {"decoupled_weight_decay": True},
    "Adafactor": COMMON | {"beta2_decay": -0.5, "eps": (1e-5, 0.01), "d": 1.5},
    "Muon": {"lr": 0.02, "weight_decay": 0.2, "momentum": 0.9, "nesterov": False, "eps": 1e-5}
    | {"ns_coefficients": (3.0, -4.0, 2.0), "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"},
}
each_rule = pytest.mark.parametrize("kind", SETTINGS)


def build(kind: str, dtype: torch.dtype = torch.float32, value: float = 3.0) -> nn.Module:
    """No two shapes are equal. `late` has no gradient until a test gives it one."""
    shapes: dict[str, Any] = {"tall": (5, 3), "wide": (3, 5), "late": (2, 4)}
    shapes |= {} if kind == "Muon" else {"cube": (2, 3, 4), "bias": (5,), "scalar": ()}
    model = holding(shapes, value).to(dtype)
    model.get_parameter("late").requires_grad_(False)
    return model


def make(kind: str, model: nn.Module, **settings: Any) -> Optimizer:
    optimizer: Optimizer = getattr(optim, kind)(model.parameters(), **settings)
    return optimizer


def run(kind: str, dtype: Any = torch.float32, **settings: Any) -> tuple[nn.Module, Optimizer]:
    return trained(partial(make, kind, **settings), build(kind, dtype))


def settings_in(path: Path) -> Any:
    return manifest_of(path)["groups"][0]["settings"]


def set_settings(path: Path, **settings: Any) -> None:
    version = contents(path)[0]["cubestep.version"]
    rewrite(path, lambda manifest, _: manifest["groups"][0].update(settings=settings), version)


def assert_continue_alike(*runs: tuple[nn.Module, Optimizer]) -> None:
    assert_same(*(snapshot(*own) for own in runs))
    for model, optimizer in runs:
        model.requires_grad_(True)
        # RAdam changes its formula at the sixth step.
        train(model, optimizer, range(3, 8))
    assert_same(*(snapshot(*own) for own in runs))


@each_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_default", [True, False])
def test_a_live_run_continues_with_the_same_bits(
    kind: str, dtype: torch.dtype, is_default: bool, path: Path
) -> None:
    model, optimizer = run(kind, dtype, **({} if is_default else SETTINGS[kind]))
    save(model, optimizer, path)
    resumed = make(kind, other := build(kind, dtype, 1.0))
    load(other, resumed, path)
    assert_continue_alike((other, resumed), (model, optimizer))


@each_rule
def test_a_file_with_no_names_continues_with_the_same_bits(kind: str, path: Path) -> None:
    model, optimizer = run(kind, **SETTINGS[kind])
    file, out = path.with_name("train.pt"), path.with_name("out.pt")
    torch.save(snapshot(model, optimizer), file)
    command("from-torch", file, path, "--in-model-order")
    torch.save(snapshot(*trained(partial(make, kind), build(kind, value=1.0))), file)
    command("to-torch", file, path, "--out", out, "--in-model-order")

    resumed, saved = make(kind, other := build(kind)), torch.load(out)
    other.load_state_dict(saved["model"])
    resumed.load_state_dict(saved["optimizer"])
    assert_continue_alike((other, resumed), (model, optimizer))


@each_rule
def test_a_state_shows_its_parameters_shapes(kind: str, path: Path) -> None:
    model = build(kind).requires_grad_(True)
    optimizer = getattr(optim, kind)(list(model.parameters())[::-1])
    train(model, optimizer)
    torch.save(snapshot(model, optimizer), file := path.with_name("train.pt"))
    command("from-torch", file, path)
    assert [own["name"] for own in manifest_of(path)["tensors"]] == list(model.state_dict())[::-1]


@each_rule
def test_a_file_has_the_rules_name_settings_and_arrays(kind: str, path: Path) -> None:
    model, optimizer = run(kind, **SETTINGS[kind])
    save(model, optimizer, path)
    (metadata, entries), manifest = contents(path), manifest_of(path)
    group = {"name": "default", "rule": kind.lower(), "settings": SETTINGS[kind]}
    assert manifest["groups"] == [json.loads(json.dumps(group))]
    assert isinstance(settings_in(path).get("ns_steps", 0), int)
    described = {
        "NAdam": {"mu_product": {"len": 1, "extent": "tensor"}},
        "Adafactor": {
            "row_var": {"len": 5, "extent": "row"},
            "col_var": {"len": 3, "extent": "column"},
        },
    }
    assert manifest["tensors"][0].get("arrays") == described.get(kind)
    assert metadata["cubestep.version"] == ("2" if kind in described else "1")
    assert metadata["cubestep.checksums"] == checksums(metadata, entries)

    state = {"step": torch.tensor(1)} | optimizer.state[model.get_parameter("tall")]
    for array, values in state.items():
        assert entries[f"tall/{array}"].reshape(-1).tolist() == values.reshape(-1).tolist()
        first = {"sum": 0.25, "mu_product": 1}.get(array, 0)
        assert set(entries[f"late/{array}"].reshape(-1).tolist()) == {first}


def test_adagrads_sum_starts_where_its_group_says(path: Path) -> None:
    model = holding({"first": (1,), "added": (2,)})
    optimizer = optim.Adagrad([model.first])
    optimizer.add_param_group({"params": [model.added], "initial_accumulator_value": 0.5})
    save(model, optimizer, path)
    assert contents(path)[1]["added/sum"].tolist() == [0.5, 0.5]


@each_rule
def test_a_missing_setting_takes_pytorchs_default(kind: str, path: Path) -> None:
    save(*run(kind), path)
    set_settings(path)
    model, optimizer = run(kind, **SETTINGS[kind])
    load(model, optimizer, path)
    want = make(kind, model).state_dict()["param_groups"]
    want[0] |= {"adjust_lr_fn": "original"} if kind == "Muon" else {}
    assert_same(optimizer.state_dict()["param_groups"], want)


@each_rule
def test_a_rule_is_known_before_the_first_step_and_is_no_other(kind: str, path: Path) -> None:
    model = build("Muon")
    optimizer = getattr(optim, kind)(model.named_parameters())
    optimizer.param_groups[0] |= {"initial_lr": 0.1, "max_momentum": 0.9}
    cubestep_torch.write(optimizer.state_dict(), model.state_dict(), path)
    for other in {*SETTINGS, "Adam", "SGD"} - {kind}:
        with pytest.raises(ValueError, match=f"is {kind.lower()}, not {other.lower()}"):
            load(model, make(other, model), path)


@pytest.mark.parametrize("kind", list(SETTINGS)[:6])
def test_complex_and_empty_parameters_come_back(kind: str, path: Path) -> None:
    def odd() -> nn.Module:
        return nn.ParameterDict({"z": torch.full((2, 3), 1 + 2j), "empty": torch.ones(0, 2)})

    model, optimizer = trained(partial(make, kind, **SETTINGS[kind]), odd())
    save(model, optimizer, path)
    assert not any(v.numel() for k, v in contents(path)[1].items() if "empty/" in k and v.ndim)
    resumed = make(kind, other := odd())
    load(other, resumed, path)
    assert_same(resumed.state[other.get_parameter("z")], optimizer.state[model.get_parameter("z")])
    train(other, resumed)


def test_a_lookalike_is_refused(path: Path) -> None:
    def write(kind: str, *without: str, **added: Any) -> None:
        model, optimizer = run(kind)
        state = cubestep_torch.named_state(model, optimizer)
        group = state["param_groups"][0] | added
        state["param_groups"] = [{k: v for k, v in group.items() if k not in without}]
        cubestep_torch.write(state, model.state_dict(), path)

    with pytest.raises(ValueError, match="none of PyTorch's .*: its settings are alpha, "):
        write("RMSprop", "foreach", lr_in_momentum=True)
    with pytest.raises(ValueError, match="none of PyTorch's"):
        write("RAdam", "decoupled_weight_decay", "maximize")
    with pytest.raises(ValueError, match=r"has the state \['exp_avg_sq'\], unlike Adamax"):
        write("RAdam", "decoupled_weight_decay")
    with pytest.raises(ValueError, match="settings of RMSprop and of Adadelta"):
        write("RMSprop", rho=0.9)
    model, optimizer = run("RAdam")
    optimizer.param_groups[0]["amsgrad"] = False
    with pytest.raises(ValueError, match="a group of RAdam has the settings of Adam"):
        save(model, optimizer, path)
    assert not path.exists()


@pytest.mark.parametrize(
    ("rule", "key"),
    [("AdamW", "cautious_weight_decay"), ("Muon", "cautious_weight_decay"), ("Muon", "normuon")],
)
def test_a_formula_that_pytorch_lacks_is_refused(rule: str, key: str, path: Path) -> None:
    save(*run(rule), path)
    rewrite(path, lambda manifest, _: manifest["groups"][0]["settings"].update({key: True}))
    with pytest.raises(ValueError, match=f"has {key}, which PyTorch's rule lacks"):
        load(*run(rule), path)


def test_a_matrix_in_blocks_is_refused(path: Path) -> None:
    save(*run("Muon"), path)
    rewrite(path, lambda manifest, _: manifest["tensors"][0].update(layout={"blocks": [1, 1]}))
    with pytest.raises(ValueError, match="was trained as a stack or in blocks"):
        load(*run("Muon"), path)


@pytest.mark.parametrize("rule", ["lion", "adan", "lamb"])
def test_a_rule_that_pytorch_lacks_is_refused(rule: str, path: Path) -> None:
    save(*trained(), path)
    rewrite(path, lambda manifest, _: manifest["groups"][0].update(rule=rule))
    with pytest.raises(ValueError, match=f"has the rule {rule}, which torch.optim lacks"):
        load(*trained(), path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, e: t["arrays"]["row_var"].update(extent="column"), "one number for each row"),
        (lambda t, e: t.pop("arrays"), "one number for each row"),
        (lambda t, e: t["arrays"].update(weights={"len": 15, "extent": "row"}), "for each row"),
        (lambda t, e: e.pop("tall/col_var"), "no col_var of 'tall'"),
        (lambda t, e: e.update({"tall/variance": torch.ones(15)}), "arrays .'variance'."),
    ],
)
def test_an_array_of_another_extent_is_refused(
    change: Callable[..., object], message: str, path: Path
) -> None:
    save(*run("Adafactor"), path)
    rewrite(path, lambda manifest, entries: change(manifest["tensors"][0], entries), "2")
    with pytest.raises(ValueError, match=message):
        load(*run("Adafactor"), path)


def test_each_share_has_its_own_copy_of_nadams_product(path: Path) -> None:
    model, optimizer = trained(partial(make, "NAdam"), holding({"w": (5,)}))
    save(model, optimizer, path)
    (metadata, whole), manifest, set_id = contents(path), manifest_of(path), "0" * 16
    for number, (start, end) in enumerate([(0, 0), (0, 4), (4, 5), (5, 5)]):
        entries = {key: own[start:end].clone() if own.ndim else own for key, own in whole.items()}
        entries["w/mu_product"] = whole["w/mu_product"][: end - start].clone()
        manifest["tensors"][0]["start"] = start
        manifest["tensors"][0]["arrays"]["mu_product"]["len"] = len(entries["w/mu_product"])
        metadata["cubestep.manifest"] = json.dumps(manifest)
        metadata["cubestep.share"] = f"share {number} of 4 in set {set_id}"
        metadata["cubestep.checksums"] = checksums(metadata, entries)
        save_file(entries, path.with_name(f"share-{number}.{set_id}.safetensors"), metadata)
    path.with_name("index.json").write_text(json.dumps({"version": 1, "set": set_id, "shares": 4}))
    resumed = make("NAdam", other := holding({"w": (5,)}))
    load(other, resumed, path.parent)
    assert_same(snapshot(other, resumed), snapshot(model, optimizer))


def test_adafactors_implied_epsilon_keeps_its_value(path: Path) -> None:
    def loaded(dtype: torch.dtype) -> Any:
        model, optimizer = run("Adafactor", dtype)
        load(model, optimizer, path)
        return optimizer.param_groups[0]["eps"][0]

    save(*run("Adafactor"), path)
    assert settings_in(path)["eps"] == [None, 1e-3]
    assert (loaded(torch.float32), loaded(torch.bfloat16)) == (None, 2**-23)

    # The state shows the parameters' type, though the saved weights have lost it.
    model, optimizer = run("Adafactor", torch.bfloat16)
    weights = {key: value.float() for key, value in model.state_dict().items()}
    cubestep_torch.write(cubestep_torch.named_state(model, optimizer), weights, path)
    assert settings_in(path)["eps"] == [2**-7, 1e-3]
    assert (loaded(torch.float32), loaded(torch.bfloat16)) == (2**-7, None)

    mixed = nn.ParameterDict({"a": torch.ones(2), "b": torch.ones(2).bfloat16()})
    with pytest.raises(ValueError, match="give each type its own group"):
        save(*trained(partial(make, "Adafactor"), mixed), path)


def test_muons_own_settings_are_put_into_pytorchs_terms(path: Path) -> None:
    model, optimizer = run("Muon")
    save(model, optimizer, path)
    assert settings_in(path)["adjust_lr_fn"] == "original"
    own = {"ns_schedule": [[3, -4, 2]] * 2, "output_axis": "last", "matrix_instructions": False}
    set_settings(path, adjust_lr_fn="match_rms_adamw", **own)
    load(model, optimizer, path)
    (group,) = optimizer.param_groups
    assert (group["ns_coefficients"], group["ns_steps"]) == ((3, -4, 2), 2)
    assert group.keys().isdisjoint(own)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ns_schedule": [[3, -4, 2], [2, -1.5, 0.5]]}, "ns_schedule of group 'default' changes"),
        ({"output_axis": "last"}, "output_axis 'last'"),
        ({"adjust_lr_fn": "other"}, "adjust_lr_fn is 'other'"),
        ({"maximize": True}, "has maximize"),
        ({"ns_steps": 2.5}, "ns_steps is 2.5"),
        ({"ns_step": 2}, "unknown .'ns_step'."),
    ],
)
def test_a_muon_that_pytorch_cannot_run_is_refused(settings: Any, message: str, path: Path) -> None:
    save(*run("Muon"), path)
    set_settings(path, **settings)
    with pytest.raises(ValueError, match=message):
        load(*run("Muon"), path)


def test_a_parameter_that_pytorch_cannot_step_is_refused(path: Path) -> None:
    model = holding({"w": (2, 2), "conv": (2, 2, 2)})
    optimizer = optim.Muon([model.w])
    optimizer.add_param_group({"params": [model.conv]})
    with pytest.raises(ValueError, match="'conv' has 3 axes"):
        save(model, optimizer, path)
    model = nn.ParameterDict({"z": torch.full((2,), 1j)})
    with pytest.raises(ValueError, match="'z' is complex"):
        save(model, make("Adafactor", model), path)


def pair(seed: int, steps: range = range(3)) -> tuple[nn.Module, list[Optimizer]]:
    """Muon for the matrices, beside AdamW for the rest."""
    model = network(seed)
    matrices, rest = ([p for p in model.parameters() if p.ndim == axes] for axes in (2, 1))
    optimizers = [optim.AdamW(rest), optim.Muon([{"params": matrices, "name": "matrices"}])]
    step_all(model, optimizers, steps)
    return model, optimizers


def step_all(model: nn.Module, optimizers: list[Optimizer], steps: range) -> None:
    for step in steps:
        set_gradients(model, step)
        for optimizer in optimizers:
            optimizer.step()


def snapshots(model: nn.Module, optimizers: list[Optimizer]) -> dict[str, Any]:
    return snapshot(model, optimizers[0]) | {"muon": optimizers[1].state_dict()}


def test_two_live_optimizers_share_a_checkpoint(path: Path) -> None:
    save(*(first := pair(0)), path)
    rules = [(group["name"], group["rule"]) for group in manifest_of(path)["groups"]]
    assert rules == [("default", "adamw"), ("matrices", "muon")]
    load(*(second := pair(1, range(0))), path)
    for own in (first, second):
        step_all(*own, range(3, 6))
    assert_same(snapshots(*second), snapshots(*first))

    model, optimizers = first
    with pytest.raises(ValueError, match="needs an optimizer for each: pass a list"):
        load(model, optimizers[0], path)
    with pytest.raises(ValueError, match="more than once"):
        save(model, [*optimizers, optim.SGD(model.parameters())], path)


def test_two_saved_optimizers_share_a_checkpoint(path: Path, capsys: Capture) -> None:
    file, out, want = path.with_name("train.pt"), path.with_name("out.pt"), snapshots(*pair(0))
    torch.save(want, file)
    assert "['muon', 'optimizer']" in refusal(capsys, "from-torch", file, path, "--in-model-order")
    flags = ("--optimizer-key", "optimizer", "--optimizer-key", "muon", "--in-model-order")
    command("from-torch", file, path, *flags)

    torch.save(snapshots(*pair(1, range(5, 6))), file)
    start = ("to-torch", file, path, "--out", out)
    assert "--optimizer-key for each" in refusal(capsys, *start, *flags[:2], "--in-model-order")
    command(*start, *flags)
    assert_same(torch.load(out), want)


@pytest.mark.parametrize("owned", [True, False])
def test_an_average_goes_to_a_second_model(owned: bool, path: Path) -> None:
    def build(value: float) -> nn.Module:
        return holding({"w": (3,), "plain": (1,)}, value)

    save(saved := build(2.0), optim.AdamW(saved.parameters()), path, owned=owned)
    model, average = build(3.0), build(4.0)
    optimizer = optim.AdamW(model.parameters())
    with pytest.raises(ValueError, match="has no average_weights"):
        load(model, optimizer, path, average=average)
    rewrite(path, lambda _, e: e.update({"w/average_weights": torch.tensor([0.5, 0.0, -0.0])}))
    before = copy.deepcopy(snapshot(model, optimizer))
    with pytest.raises(ValueError, match="has no 'plain'"):
        load(model, optimizer, path, average=holding({"w": (3,)}))
    assert_same(snapshot(model, optimizer), before)

    load(model, optimizer, path, average=average)
    weight = 2.0 if owned else 3.0
    got = {key: values.tolist() for key, values in average.state_dict().items()}
    assert got == {"w": [0.5, weight, 0.0], "plain": [weight]}
    assert model.state_dict()["w"].tolist() == [weight] * 3


def test_an_average_is_not_left_out_silently(path: Path) -> None:
    model, optimizer = trained(model=holding({"w": (3,)}))
    save(model, optimizer, path)
    rewrite(path, lambda _, entries: entries.update({"w/average_weights": torch.ones(3)}))
    with pytest.warns(UserWarning, match="average_weights of .'w'. are left out"):
        load(model, optimizer, path)
    with pytest.warns(UserWarning, match="are left out"):
        cubestep_torch.read(path, cubestep_torch.named_state(model, optimizer), model.state_dict())


def test_muons_unclamped_rate_needs_a_torch_that_has_it(path: Path) -> None:
    def build_muon(*_: Any, adjust_lr_fn: str) -> None:
        raise ValueError(adjust_lr_fn)

    model, optimizer = run("Muon")
    optimizer.param_groups[0]["adjust_lr_fn"] = "spectral_unclamped"
    save(model, optimizer, path)
    assert settings_in(path)["adjust_lr_fn"] == "spectral_unclamped"
    load(model, optimizer, path)
    other = run("Muon")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(optim.Muon, "__init__", build_muon)
        with pytest.raises(ValueError, match="'spectral_unclamped', which torch .* lacks"):
            load(*other, path)
