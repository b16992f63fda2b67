"""Convert between cubestep checkpoints and `torch.optim.AdamW.state_dict()`.

As a module, `save` and `load` take a live model and its optimizer. As a script, it converts files:

    python cubestep_torch.py from-torch train.pt optimizer.safetensors
    python cubestep_torch.py to-torch train.pt optimizer.safetensors --out resumed.pt

`train.pt` holds `{"model": model.state_dict(), "optimizer": optimizer.state_dict()}`. The optimizer
must have been given `model.named_parameters()`, since its state has no names otherwise.
"""

import argparse
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

VERSION = "1"
SETTINGS = ("lr", "betas", "eps", "weight_decay", "amsgrad", "maximize")

StateDict = dict[str, Any]
Weights = Mapping[str, torch.Tensor]


def group_name(index: int, group: StateDict) -> str:
    """A parameter group's own "name", or else "default" for the first and "group1" and so on."""
    return str(group.get("name", f"group{index}" if index else "default"))


def rule_of(group: StateDict) -> str:
    return "adamw" if group.get("decoupled_weight_decay", True) else "adam"


def moments_of(group: StateDict) -> list[str]:
    return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]


def members(group: StateDict) -> dict[str, int]:
    """The name and the index of each parameter of a group."""
    if group["params"] and "param_names" not in group:
        raise ValueError("the optimizer's state has no names: give it model.named_parameters()")
    return dict(zip(group.get("param_names", []), group["params"], strict=True))


def flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", torch.float32, copy=True).reshape(-1).contiguous()


def write(state_dict: StateDict, weights: Weights, path: Path, *, owned: bool = True) -> None:
    """Write a checkpoint. `owned` says whether cubestep will own the weights, and so needs them."""
    entries: dict[str, torch.Tensor] = {}
    groups, tensors = [], []
    for index, group in enumerate(state_dict["param_groups"]):
        label = group_name(index, group)
        settings = {key: group[key] for key in SETTINGS}
        groups.append({"name": label, "rule": rule_of(group), "settings": settings})
        for name, number in members(group).items():
            # PyTorch has no state for a parameter that never had a gradient, such as a frozen one.
            state, size = state_dict["state"].get(number, {}), weights[name].numel()
            tensors.append({"name": name, "group": label, "start": 0, "total": size})
            entries[f"{name}/step"] = torch.tensor(int(state.get("step", 0)))
            for moment in moments_of(group):
                entries[f"{name}/{moment}"] = flat(state[moment]) if state else torch.zeros(size)
            if owned:
                entries[f"{name}/weights"] = flat(weights[name])
    manifest = json.dumps({"groups": groups, "tensors": tensors, "loss_scale": None}, default=float)
    partial = path.with_name(f".{path.name}.tmp")
    save_file(entries, partial, {"cubestep.version": VERSION, "cubestep.manifest": manifest})
    os.replace(partial, path)


def expect_names(what: str, found: set[str], expected: set[str]) -> None:
    if found != expected:
        missing, extra = sorted(expected - found), sorted(found - expected)
        raise ValueError(f"the file's {what} do not fit: it lacks {missing}, and adds {extra}")


def read(path: Path, template: StateDict, weights: Weights) -> tuple[StateDict, Weights]:
    """The checkpoint as a state dict with `template`'s groups, and the weights that it holds."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        version = metadata.get("cubestep.version")
        if version != VERSION:
            raise ValueError(f"{path} has format version {version}, and this reads {VERSION}")
        entries = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    manifest = json.loads(metadata["cubestep.manifest"])
    records = {record["name"]: record for record in manifest["groups"]}
    ours = {group_name(*indexed): indexed[1] for indexed in enumerate(template["param_groups"])}
    expect_names("groups", set(records), set(ours))

    def shaped(name: str, array: str) -> torch.Tensor:
        values, like = entries[f"{name}/{array}"], weights[name]
        if values.numel() != like.numel():
            raise ValueError(f"{name!r} has {values.numel()} elements, not {like.numel()}")
        return values.reshape(like.shape)

    result: StateDict = {"state": {}, "param_groups": []}
    loaded = {}
    for label, old in ours.items():
        if records[label]["rule"] != rule_of(old):
            raise ValueError(f"group {label!r} is {records[label]['rule']}, not {rule_of(old)}")
        settings = records[label]["settings"]
        group = old | settings | {"betas": tuple(settings["betas"])}
        result["param_groups"].append(group)
        names = {tensor["name"] for tensor in manifest["tensors"] if tensor["group"] == label}
        expect_names(f"tensors of group {label!r}", names, set(members(group)))
        for name, number in members(group).items():
            state = {moment: shaped(name, moment) for moment in moments_of(group)}
            if entries[f"{name}/step"] > 0:
                result["state"][number] = {"step": entries[f"{name}/step"].float()} | state
            for array in ("weights", "master_weights"):
                if f"{name}/{array}" in entries:
                    loaded[name] = shaped(name, array)
    return result, loaded


def named_state(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> StateDict:
    """The optimizer's state dict, with the model's names. Tied weights have their first one."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    state_dict: StateDict = optimizer.state_dict()
    for saved, live in zip(state_dict["param_groups"], optimizer.param_groups, strict=True):
        saved["param_names"] = [names[parameter] for parameter in live["params"]]
    return state_dict


def assign(weights: Weights, loaded: Weights) -> None:
    """Copy in place, so that tied weights follow."""
    with torch.no_grad():
        for name, values in loaded.items():
            weights[name].copy_(values)


def save(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, path: Path, *, owned: bool = True
) -> None:
    write(named_state(model, optimizer), dict(model.named_parameters()), Path(path), owned=owned)


def load(model: torch.nn.Module, optimizer: torch.optim.Optimizer, path: Path) -> None:
    weights = dict(model.named_parameters())
    state_dict, loaded = read(path, named_state(model, optimizer), weights)
    optimizer.load_state_dict(state_dict)
    assign(weights, loaded)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("direction", choices=["from-torch", "to-torch"])
    parser.add_argument("torch_file", type=Path)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--out", type=Path, help="the file that to-torch writes")
    parser.add_argument("--adopted", action="store_true", help="from-torch leaves the weights out")
    args = parser.parse_args()
    if (args.direction == "to-torch") != (args.out is not None):
        parser.error("--out goes with to-torch")

    saved = torch.load(args.torch_file, map_location="cpu", weights_only=True)
    if args.out is None:
        write(saved["optimizer"], saved["model"], args.checkpoint, owned=not args.adopted)
    else:
        saved["optimizer"], loaded = read(args.checkpoint, saved["optimizer"], saved["model"])
        assign(saved["model"], loaded)
        torch.save(saved, args.out)


if __name__ == "__main__":
    main()
