"""Checkpoints with Burn's names and layouts, and with other groups than PyTorch's."""

import copy
import json
from collections import OrderedDict
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import save_file
from support import (
    Capture,
    Make,
    assert_same,
    back,
    checksums,
    command,
    contents,
    manifest_of,
    named,
    network,
    refusal_back,
    rewrite,
    snapshot,
    train,
    trained,
)
from torch import nn, optim

from cubestep_torch import load, save

BURNS_NAMES = {"norm.weight": "norm.gamma", "norm.bias": "norm.beta"}
LINEARS = ["square.weight", "wide.weight"]


def build(seed: int = 0, outputs: int = 3) -> nn.Module:
    """The embedding is square too, and has the same layout in Burn."""
    torch.manual_seed(seed)
    layers = {"words": nn.Embedding(4, 4), "square": nn.Linear(4, 4), "norm": nn.LayerNorm(4)}
    return nn.Sequential(OrderedDict(layers | {"wide": nn.Linear(4, outputs)}))


def as_burns(path: Path, release: str = "new", **more_notes: Any) -> None:
    """Turn the converter's file into the one that Burn's adapter writes for the same run."""
    metadata, entries = contents(path)
    manifest = manifest_of(path)
    burns: dict[str, torch.Tensor] = {}
    for record in manifest["tensors"]:
        name = record["name"]
        arrays = {k.split("/")[1]: v for k, v in entries.items() if k.startswith(f"{name}/")}
        if name in LINEARS:
            for array, values in arrays.items():
                if len(values.reshape(-1)) == record["total"]:
                    arrays[array] = values.view(record["shape"]).T.flatten()
            if "row_var" in arrays:
                arrays["row_var"], arrays["col_var"] = arrays["col_var"], arrays["row_var"]
                for array in ("row_var", "col_var"):
                    record["arrays"][array]["len"] = len(arrays[array])
            record["shape"].reverse()
        record |= {"name": BURNS_NAMES.get(name, name), "holder": "lent"}
        burns |= {f"{record['name']}/{array}": values for array, values in arrays.items()}
        if release == "0.1.0":
            del record["shape"], record["holder"]
    for group in manifest["groups"]:
        if group["rule"] == "muon":
            group["settings"] |= {"output_axis": "last", "adjust_lr_fn": None}

    notes = {"ids": {}, "frozen": [], "later": {}} | more_notes
    if release == "new":
        notes |= {"transposed": LINEARS, "torch_names": {v: k for k, v in BURNS_NAMES.items()}}
    metadata = {"cubestep.version": metadata["cubestep.version"]}
    metadata["cubestep.manifest"] = json.dumps(manifest)
    if release != "0.1.0":
        metadata["user.cubestep-burn"] = json.dumps(notes)
        metadata["cubestep.checksums"] = checksums(metadata, burns)
    save_file(burns, path, metadata)


def burns_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    return {
        BURNS_NAMES.get(name, name): values.T.contiguous() if name in LINEARS else values
        for name, values in model.state_dict().items()
    }


RULES: dict[str, Make] = {
    "adamw": named,
    "adafactor": lambda model: optim.Adafactor(model.parameters()),
    "muon": lambda model: optim.Muon([model.get_parameter(name) for name in LINEARS]),
}


@pytest.mark.parametrize("rule", RULES)
def test_burns_state_loads_in_pytorchs_layout(rule: str, path: Path) -> None:
    model, optimizer = trained(RULES[rule], build())
    average = build(1)
    save(model, optimizer, path, owned=False, average=average)
    as_burns(path)
    resumed = RULES[rule](other := copy.deepcopy(model))
    other_average = build(2)
    assert load(other, resumed, path, average=other_average) == {}
    assert_same(snapshot(other, resumed), snapshot(model, optimizer))
    assert_same(other_average.state_dict()[LINEARS[0]], average.state_dict()[LINEARS[0]])


@pytest.mark.parametrize(
    ("release", "doubtful"),
    [
        ("0.1.1", "'square.weight', 'words.weight'"),
        ("0.1.0", "'square.weight', 'wide.weight', 'words.weight'"),
    ],
)
def test_an_older_layout_is_not_guessed(release: str, doubtful: str, path: Path) -> None:
    model, optimizer = trained(named, build())
    save(model, optimizer, path, owned=False)
    as_burns(path, release)
    resumed = named(model)
    with pytest.raises(ValueError, match=f"{doubtful}.* load and save it with this release"):
        load(model, resumed, path)
    with pytest.raises(ValueError, match="--transpose sqare.* matches none"):
        load(model, resumed, path, transpose=["sqare.*"])
    load(model, resumed, path, transpose=["square.*", "wide.*"])
    assert_same(resumed.state_dict(), optimizer.state_dict())


def test_shares_with_no_notes_may_be_burns(path: Path) -> None:
    model, optimizer = trained(named, build())
    save(model, optimizer, path)
    metadata, entries = contents(path)
    del metadata["cubestep.origin"]
    metadata["cubestep.share"] = f"share 0 of 1 in set {0:016x}"
    metadata["cubestep.checksums"] = checksums(metadata, entries)
    save_file(entries, path, metadata)
    resumed = named(other := build(1))
    with pytest.raises(ValueError, match="may be Burn's"):
        load(other, resumed, path)
    load(other, resumed, path, transpose=[])
    assert_same(snapshot(other, resumed), snapshot(model, optimizer))


def test_a_sharded_runs_statistics_reach_the_model(file: Path, path: Path) -> None:
    model, optimizer = trained(named, nn.Sequential(OrderedDict(norm=nn.BatchNorm1d(2))))
    torch.save(snapshot(model, optimizer), file)
    save(model, optimizer, path)
    as_burns(path, statistics={"norm.running_mean": {"shape": [2], "bits": [1 << 30, 3 << 30]}})
    assert back(file, path)["model"]["norm.running_mean"].tolist() == [2, -2]
    load(model, optimizer, path)
    assert model.get_buffer("norm.running_mean").tolist() == [2, -2]


def test_a_layer_that_burn_froze_needs_no_state(path: Path) -> None:
    model = build()
    model.get_submodule("norm").requires_grad_(False)
    training = [pair for pair in model.named_parameters() if pair[1].requires_grad]
    train(model, optimizer := optim.AdamW(training))
    save(model, optimizer, path, owned=False)
    as_burns(path, frozen=["norm.gamma", "norm.beta"])
    load(model, resumed := named(model), path)
    assert_same(dict(resumed.state), dict(optimizer.state))


def test_other_names_are_mapped(path: Path) -> None:
    model, optimizer = trained(named, build())
    save(model, optimizer, path)
    resumed = named(other := nn.ModuleDict({"net": build(1)}))
    with pytest.raises(ValueError, match="pass --rename"):
        load(other, resumed, path)
    with pytest.raises(ValueError, match="both become"):
        load(other, resumed, path, rename=lambda _: "net.wide.bias")
    load(other, resumed, path, rename=lambda name: f"net.{name}")
    assert_same(other["net"].state_dict(), model.state_dict())


@pytest.mark.parametrize("outputs", [3, 4])
@pytest.mark.parametrize("layout", ["burn", "torch"])
def test_a_run_of_burns_goes_to_a_file(
    outputs: int, layout: str, file: Path, path: Path, capsys: Capture
) -> None:
    model, optimizer = trained(named, build(outputs=outputs))
    torch.save(snapshot(model, optimizer), file)
    train(model, optimizer, range(3, 5))
    save(model, optimizer, path, owned=False)
    as_burns(path)
    weights = file.with_name("model.safetensors")
    stored = burns_weights(model) if layout == "burn" else model.state_dict()
    save_file(stored, weights, {"producer": "burn"})
    flags: list[object] = ["--weights", weights]
    if outputs == 4:
        assert "does not show its layout" in refusal_back(capsys, file, path, *flags)
        flags += ["--weights-layout", layout]
    assert_same(back(file, path, *flags), snapshot(model, optimizer))
    command("from-torch", file.with_name("out.pt"), path)
    assert "user.cubestep-burn" not in contents(path)[0]


def test_a_group_takes_its_tensors_own_settings(path: Path) -> None:
    def as_a_recipe_has_it(manifest: Any, _: object) -> None:
        (default,) = manifest["groups"]
        settings = default["settings"] | {"weight_decay": 0.0}
        manifest["groups"].append(default | {"name": "no decay", "settings": settings})
        for record in manifest["tensors"]:
            record["group"] = "no decay" if record["name"].endswith("bias") else "default"
            if record["name"] == "2.weight":
                record["lr_factor"] = 8

    def grouped(*groups: list[str]) -> optim.Optimizer:
        return optim.AdamW([{"params": list(map(model.get_parameter, own))} for own in groups])

    model, optimizer = trained(lambda model: optim.AdamW(model.parameters(), lr=0.25), network())
    save(model, optimizer, path)
    rewrite(path, as_a_recipe_has_it)
    biases = ["0.bias", "1.bias", "2.bias"]
    load(model, resumed := grouped(biases, ["2.weight"], ["0.weight", "1.weight"]), path)
    found = [(group["lr"], group["weight_decay"]) for group in resumed.param_groups]
    assert found == [(0.25, 0), (2, 0.01), (0.25, 0.01)]
    assert_same(dict(resumed.state), dict(optimizer.state))

    with pytest.raises(ValueError, match=r"only one weight_decay.* move \['0.weight', '1.weight'"):
        load(model, grouped([*biases, "0.weight", "1.weight"], ["2.weight"]), path)
    two_groups = grouped(biases, ["0.weight", "1.weight", "2.weight"])
    with pytest.raises(ValueError, match=r"only one lr,.* move \['2.weight'\]"):
        load(model, two_groups, path)
    rewrite(path, lambda manifest, _: manifest["groups"][0]["settings"].update(lr=0.0))
    with pytest.raises(ValueError, match="only one lr_factor"):
        load(model, two_groups, path)
