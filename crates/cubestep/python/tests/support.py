"""What the tests share. Files are read and made here without any of the converter's code."""

import json
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn
from torch.optim import Optimizer

from cubestep_torch.command import main

STORED = Path(__file__).resolve().parents[4] / "tests" / "checkpoints"
SAMPLES = Path(__file__).resolve().parent / "samples"

Make = Callable[[nn.Module], Optimizer]
Capture = pytest.CaptureFixture[str]


def network(seed: int = 0) -> nn.Module:
    """Its first two layers have equal shapes, so a wrong pairing would raise no error."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3))


def holding(shapes: dict[str, Any], value: float = 3.0) -> nn.Module:
    """A model with a parameter of each name and shape."""
    model = nn.Module()
    for name, shape in shapes.items():
        *path, last = name.split(".")
        owner = model
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = owner.get_submodule(part)
        owner.register_parameter(last, nn.Parameter(torch.full(shape, value)))
    return model


def set_gradients(model: nn.Module, step: int) -> None:
    generator = torch.Generator().manual_seed(step)
    for parameter in model.parameters():
        if parameter.requires_grad:
            values = torch.randn(parameter.shape, dtype=parameter.dtype, generator=generator)
            parameter.grad = torch.empty_like(parameter).copy_(values)


def train(model: nn.Module, optimizer: Optimizer, steps: Iterable[int] = range(3)) -> None:
    for step in steps:
        set_gradients(model, step)
        optimizer.step()


def adamw(model: nn.Module) -> Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def named(model: nn.Module) -> Optimizer:
    return torch.optim.AdamW(model.named_parameters())


def trained(make: Make = adamw, model: nn.Module | None = None) -> tuple[nn.Module, Optimizer]:
    model = network() if model is None else model
    optimizer = make(model)
    train(model, optimizer)
    return model, optimizer


def assert_same(got: Any, want: Any) -> None:
    """Equal in every type, key and bit."""
    if isinstance(want, dict):
        assert got.keys() == want.keys()
        for key in want:
            assert_same(got[key], want[key])
    elif isinstance(want, list | tuple):
        assert type(got) is type(want)
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif isinstance(want, torch.Tensor):
        torch.testing.assert_close(got, want, rtol=0, atol=0, check_stride=True)
    else:
        assert isinstance(got, torch.Tensor) is False and got == want


def snapshot(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def contents(path: Path) -> tuple[dict[str, str], dict[str, torch.Tensor]]:
    with safe_open(path, "pt") as file:
        return file.metadata(), {key: file.get_tensor(key).clone() for key in sorted(file.keys())}


def manifest_of(path: Path) -> Any:
    return json.loads(contents(path)[0]["cubestep.manifest"])


def checksums(metadata: dict[str, str], entries: dict[str, torch.Tensor]) -> str:
    covered = sorted((k.encode(), v.encode()) for k, v in metadata.items())
    blobs = [b"".join(k + b"\0" + v + b"\0" for k, v in covered if k != b"cubestep.checksums")]
    for key in sorted(entries, key=str.encode):
        blobs.append(bytes(entries[key].reshape(-1).view(torch.uint8).tolist()))
    return "".join(f"{zlib.crc32(blob):08x}" for blob in blobs)


def rewrite(
    path: Path, change: Callable[[Any, dict[str, torch.Tensor]], object], version: str = "1"
) -> None:
    """Let `change` edit the manifest and the entries, and give the file right checksums."""
    (metadata, entries), manifest = contents(path), manifest_of(path)
    change(manifest, entries)
    metadata |= {"cubestep.manifest": json.dumps(manifest), "cubestep.version": version}
    save_file(entries, path, metadata | {"cubestep.checksums": checksums(metadata, entries)})


def assert_paired(path: Path, model: nn.Module, optimizer: Optimizer) -> None:
    """The file has each of the optimizer's parameters, with its own state under its own name."""
    entries, names = contents(path)[1], {p: name for name, p in model.named_parameters()}
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    assert {key.rpartition("/")[0] for key in entries} == {names[p] for p in parameters}
    for parameter in parameters:
        arrays = {"weights": parameter} | optimizer.state.get(parameter, {})
        for array, values in arrays.items():
            found = entries[f"{names[parameter]}/{array}"]
            assert found.reshape(-1).tolist() == values.reshape(-1).tolist(), names[parameter]


def command(*args: object) -> None:
    main([str(arg) for arg in args])


def back(file: Path, path: Path, *flags: object) -> Any:
    """What `to-torch` makes of `file` and the checkpoint at `path`."""
    command("to-torch", file, path, "--out", file.with_name("out.pt"), *flags)
    return torch.load(file.with_name("out.pt"), weights_only=True)


def refusal_back(capsys: Capture, file: Path, path: Path, *flags: object) -> str:
    """The line with which `to-torch` refuses, having written nothing."""
    out = file.with_name("refused.pt")
    line = refusal(capsys, "to-torch", file, path, "--out", out, *flags)
    assert not out.exists()
    return line


def refusal(capsys: Capture, *args: object) -> str:
    """The one line with which the command refuses `args`."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stopped:
        command(*args)
    (line,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 1
    return line
