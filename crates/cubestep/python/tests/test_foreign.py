"""Other libraries' optimizers, which have the settings of PyTorch's and compute other numbers."""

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
    named,
    network,
    refusal,
    refusal_back,
    snapshot,
    trained,
)
from torch import optim

import cubestep_torch
from cubestep_torch import load, save


def test_timms_sgdw_is_refused_by_its_keys(path: Path, capsys: Capture) -> None:
    line = refusal(capsys, "from-torch", SAMPLES / "timm_sgdw.pt", path, "--in-model-order")
    assert "['caution', 'corrected_weight_decay', 'max_lr_snapshot']" in line
    assert not path.exists()


def test_timms_older_sgdw_is_not_taken_for_sgd(file: Path, path: Path, capsys: Capture) -> None:
    saved = torch.load(SAMPLES / "timm_sgdw.pt")
    for group in saved["optimizer"]["param_groups"]:
        del group["caution"], group["corrected_weight_decay"], group["max_lr_snapshot"]
    torch.save(saved, file)
    start = ("from-torch", file, path, "--in-model-order")
    assert "pass --rule sgd" in refusal(capsys, *start)
    command(*start, "--rule", "sgd")


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("AdamW", "caution", True),
        ("AdamW", "clipping_threshold", None),
        ("Adam", "variant", "belief"),
        ("SGD", "trust_coeff", 0.001),
        ("SGD", "decoupled_weight_decay", True),
        ("RMSprop", "lr_in_momentum", False),
    ],
)
def test_an_unknown_key_is_refused_in_both_directions(
    kind: str, key: str, value: Any, file: Path, path: Path, capsys: Capture
) -> None:
    model, optimizer = trained(lambda model: getattr(optim, kind)(model.named_parameters()))
    optimizer.param_groups[0] |= {key: value, "label": "all", "lr_scale": 0.5}
    torch.save(snapshot(model, optimizer), file)
    assert f"has the keys ['{key}']" in refusal(capsys, "from-torch", file, path)
    with pytest.raises(ValueError, match=key):
        cubestep_torch.write(optimizer.state_dict(), model.state_dict(), path)

    command("from-torch", file, path, "--ignore-key", key)
    assert f"has the keys ['{key}']" in refusal_back(capsys, file, path)
    with pytest.raises(ValueError, match=key):
        cubestep_torch.read(path, optimizer.state_dict(), model.state_dict())
    assert_same(back(file, path, "--ignore-key", key), snapshot(model, optimizer))


def test_state_of_no_parameter_is_refused(file: Path, path: Path, capsys: Capture) -> None:
    saved = snapshot(*trained(named))
    saved["optimizer"]["slow_state"] = {}
    saved["optimizer"]["state"]["k"] = 3
    torch.save(saved, file)
    assert "has ['k', 'slow_state']" in refusal(capsys, "from-torch", file, path)


def test_a_live_optimizer_must_have_pytorchs_step(path: Path) -> None:
    def step(self: Any) -> None:
        optim.AdamW.step(self)

    plain = type("Plain", (optim.AdamW,), {})
    pair = trained(lambda model: plain(model.parameters()))
    save(*pair, path)
    assert_paired(path, *pair)

    model = network()
    cautious = type("Cautious", (optim.AdamW,), {"step": step})(model.parameters())
    wrapper = type("Lookahead", (), {"optimizer": named(model)})()
    for call in (save, load):
        with pytest.raises(ValueError, match="Cautious has a step of its own"):
            call(model, cautious, path)
        with pytest.raises(ValueError, match="Lookahead, and none of PyTorch's"):
            call(model, wrapper, path)
