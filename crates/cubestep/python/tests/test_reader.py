"""Reading files that cubestep wrote, and files that are damaged."""

import copy
import json
import random
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
from support import STORED, assert_same, contents, holding, network, rewrite, snapshot, trained
from torch.optim import AdamW

from cubestep_torch import blocks, load, save
from cubestep_torch.reader import open_checkpoint

SHARES = [f"share-{number}.0123456789abcdef.safetensors" for number in range(3)]


def load_shares(folder: Path) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    model = holding({"weight": (4133,), "bias": (11,)})
    optimizer = AdamW(model.parameters())
    assert load(model, optimizer, folder) == {"release": "0.1.0"}
    return model, optimizer


@pytest.fixture
def shares(tmp_path: Path) -> Path:
    return Path(shutil.copytree(STORED / "shares-v1", tmp_path / "shares"))


def test_a_folder_of_shares_loads_whole(shares: Path) -> None:
    rewrite(shares / SHARES[0], lambda _, entries: entries["bias/step"].fill_(99))
    rewrite(shares / SHARES[2], lambda _, entries: entries["weight/step"].fill_(99))
    model, optimizer = load_shares(shares)
    files = [contents(shares / name)[1] for name in SHARES]
    for (name, parameter), holder in zip(model.named_parameters(), (0, 2), strict=True):
        state = optimizer.state[parameter] | {"weights": parameter.detach()}
        assert state.pop("step") == files[holder][f"{name}/step"] != 99
        assert len(state) == 3
        for array, values in state.items():
            assert_same(values, torch.cat([file[f"{name}/{array}"] for file in files]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, e: e["weight/step"].add_(1), "step count of 'weight'"),
        (lambda m, e: m["groups"][0]["settings"].update(lr=1.0), "its groups"),
        (lambda m, e: m["loss_scale"].update(scale=2.0), "its loss scale"),
        (lambda m, e: m["tensors"][0].update(lr_factor=2), "the lr_factor of 'weight'"),
        (lambda m, e: m["tensors"][0].update(start=0), "in two shares"),
        (lambda m, e: e.pop("weight/exp_avg"), "element 4096 of exp_avg of 'weight' is missing"),
    ],
)
def test_shares_that_disagree_are_refused(change: Any, message: str, shares: Path) -> None:
    rewrite(shares / SHARES[1], change)
    with pytest.raises(ValueError, match=message):
        load_shares(shares)


def test_a_single_a_stale_and_a_missing_share_are_refused(shares: Path) -> None:
    with pytest.raises(ValueError, match="pass the folder"):
        load_shares(shares / SHARES[0])
    (shares / SHARES[2]).replace(shares / SHARES[1])
    with pytest.raises(ValueError, match=f"{SHARES[1]} is stale"):
        load_shares(shares)
    (shares / SHARES[1]).unlink()
    with pytest.raises(FileNotFoundError, match=SHARES[1]):
        load_shares(shares)


def test_an_unmarked_master_of_zeros_is_ignored() -> None:
    model = holding({"owned": (67,), "lent": (29,), "idle": (5,), "adopted": (41,)})
    *rest, adopted = model.parameters()
    optimizer = AdamW([{"params": rest}, {"params": [adopted], "name": "no decay"}])
    scaler, stored = torch.amp.GradScaler("cpu"), STORED / "masters-v1.safetensors"
    load(model, optimizer, stored, scaler=scaler)
    entries, weights = contents(stored)[1], model.state_dict()
    assert weights["idle"].tolist() == [3.0] * 5
    assert_same(weights["adopted"], entries["adopted/master_weights"])
    assert_same(weights["owned"], entries["owned/weights"])
    assert (scaler.get_scale(), scaler.state_dict()["_growth_tracker"]) == (32768, 2)


@pytest.mark.parametrize(
    ("holder", "master", "want"),
    [("lent", 5.0, 3.0), ("adopted", 5.0, 5.0), ("adopted", 0.0, 0.0), ("owned", 1.001, 1.001)],
)
def test_the_holder_decides_about_a_master(
    holder: str, master: float, want: float, path: Path
) -> None:
    def change(manifest: Any, entries: dict[str, torch.Tensor]) -> None:
        manifest["tensors"][0]["holder"] = holder
        entries["w/master_weights"] = torch.full((2,), master)
        if holder == "owned":
            entries["w/weights"] = entries["w/master_weights"].bfloat16()

    save(*trained(model=holding({"w": (2,)})), path, owned=False)
    rewrite(path, change, version="2")
    model = holding({"w": (2,)})
    load(model, AdamW(model.parameters()), path)
    assert_same(model.state_dict()["w"], torch.full((2,), want))


def test_a_missing_setting_takes_its_default(path: Path) -> None:
    model, optimizer = trained(lambda model: AdamW(model.parameters(), weight_decay=0.5))
    save(model, optimizer, path)
    rewrite(path, lambda manifest, _: manifest["groups"][0]["settings"].pop("weight_decay"))
    load(model, optimizer, path)
    assert optimizer.param_groups[0]["weight_decay"] == 0.01


@pytest.mark.parametrize(
    ("change", "version", "message"),
    [
        (lambda m, e: None, "3", "format version 3"),
        (lambda m, e: m.pop("tensors"), "1", "not a whole cubestep checkpoint"),
        (lambda m, e: m["tensors"].append(m["tensors"][0]), "1", "one name"),
        (lambda m, e: m["groups"][0].update(settings={"lrr": 1}), "1", "unknown .'lrr'."),
        (lambda m, e: m.update(loss_scale={"scale": 0, "clean_steps": 0}), "1", "loss scale is 0"),
        (lambda m, e: m["tensors"][0].update(lr_factor=-1), "1", "lr_factor of '0.weight'"),
        (lambda m, e: e["2.bias/step"].fill_(-1), "1", "step count of '2.bias'"),
        (lambda m, e: e.pop("2.bias/exp_avg_sq"), "1", "no exp_avg_sq of '2.bias'"),
        (lambda m, e: e.update({"2.bias/other": torch.ones(3)}), "1", "arrays .'other'."),
        (lambda m, e: e.update({"2.bias/exp_avg": torch.ones(3).half()}), "1", "type or a size"),
        (lambda m, e: e.update({"2.bias/exp_avg": torch.ones(3).byte()}), "2", "type or a size"),
    ],
)
def test_a_malformed_file_is_refused_and_changes_nothing(
    change: Callable[..., object], version: str, message: str, path: Path
) -> None:
    save(*trained(), path)
    rewrite(path, change, version)
    model, optimizer = trained(model=network(1))
    before = copy.deepcopy(snapshot(model, optimizer))
    with pytest.raises(ValueError, match=message):
        load(model, optimizer, path)
    assert_same(snapshot(model, optimizer), before)


def test_a_flipped_bit_is_refused_or_does_not_matter(path: Path) -> None:
    source = trained(model=holding({"w": (2,)}, 1.0))
    save(*source, path, metadata={"epoch": "3"})
    whole, generator = path.read_bytes(), random.Random(0)
    data_start = 8 + int.from_bytes(whole[:8], "little")
    for at in range(len(whole)):
        damaged = bytearray(whole)
        damaged[at] ^= 1 << generator.randrange(8)
        path.write_bytes(damaged)
        model = holding({"w": (2,)})
        optimizer = AdamW(model.parameters())
        try:
            metadata = load(model, optimizer, path)
        except ValueError as error:
            assert at < data_start or "of tensor 'w' is damaged" in str(error)
            assert not optimizer.state and model.state_dict()["w"].tolist() == [3, 3]
        else:
            assert at < data_start and metadata == {"epoch": "3"}
            assert_same(snapshot(model, optimizer), snapshot(*source))


def test_no_flipped_bit_of_their_key_turns_the_checksums_off(path: Path) -> None:
    save(*trained(), path)
    whole = path.read_bytes()
    start = whole.index(b"cubestep.checksums")
    for at in range(start, start + len("cubestep.checksums")):
        for bit in range(8):
            damaged = bytearray(whole)
            damaged[at] ^= 1 << bit
            path.write_bytes(damaged)
            with pytest.raises(ValueError):
                open_checkpoint(path)


def test_what_is_read_is_what_was_checked(path: Path) -> None:
    save(*trained(model=network(1)), path)
    other = path.read_bytes()
    model, optimizer = trained()
    save(model, optimizer, path)
    opened = open_checkpoint(path)
    with path.open("r+b") as file:
        file.write(other)
    assert_same(opened.tensors["0.bias"].weights(), model.state_dict()["0.bias"])


def test_every_compact_sample_decodes_to_its_twin() -> None:
    twins = sorted(STORED.glob("*-v2-twin*"))
    assert twins
    for twin in twins:
        compact = open_checkpoint(twin.with_name(twin.name.replace("-twin", "")))
        portable = open_checkpoint(twin)
        assert compact.groups == portable.groups
        assert compact.tensors.keys() == portable.tensors.keys()
        for name, want in portable.tensors.items():
            got = compact.tensors[name]
            assert (got.step, got.shape) == (want.step, want.shape)
            assert_same(got.weights(), want.weights())
            for array in want.arrays.keys() - {"weights", "master_weights"}:
                bits = [tensor.array(array).view(torch.int32) for tensor in (got, want)]
                assert_same(*bits)


@pytest.mark.parametrize("signed", [True, False])
def test_codes_decode_as_the_format_says(signed: bool, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(blocks, "TILES_AT_ONCE", 2)
    length, generator = 2 * 4096 + 1024 + 5, random.Random(1)
    data = [generator.randrange(256) for _ in range(3 * 256 + 10 * 1024)]
    assert blocks.size_in_bytes(length) == len(data)
    want = []
    for index in range(length):
        tile, burst, row = index // 4096, index // 1024 % 4, index // 256 % 4
        unit, lane = index // 4 % 64, index % 4
        header = data[tile * 4352 + 4 * unit + burst]
        code = data[tile * 4352 + 256 + burst * 1024 + 16 * unit + 4 * lane + row]
        sign, height = divmod(code, 128) if signed else (0, code)
        binade, stride = (header, 1) if header < 242 else (16 * (header - 242), 4 if signed else 8)
        eighths = 8 * binade + stride * height
        want.append(sign << 31 | (0 if signed and height == 0 else eighths << 20))
    got = blocks.decode(torch.tensor(data, dtype=torch.uint8), length, signed=signed)
    assert [bits % 2**32 for bits in got.view(torch.int32).tolist()] == want


def test_a_newer_index_is_refused(shares: Path) -> None:
    index = shares / "index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"version": 3}))
    with pytest.raises(ValueError, match="format version 3"):
        load_shares(shares)
