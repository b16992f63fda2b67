"""Converts between an optimizer's state dict, whose parameters have names, and a checkpoint."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import arrays, extras, format, settings
from .average import warn_of_average
from .errors import listed, warn
from .names import expect_distinct, expect_names, matching, members, plain_names
from .reader import Checkpoint, SavedTensor, open_checkpoint
from .rules import DECOUPLED, RULES, StateDict, family_of, group_names, rule_of
from .tensors import Weights, check_supported, flat, real_shape, shaped
from .writer import Array, write_file

PathLike = str | os.PathLike[str]


def members_in(state_dict: StateDict, weights: Weights) -> list[dict[str, int]]:
    """For each group, the index of each parameter by its key in `weights`."""
    groups = [members(group) for group in state_dict["param_groups"]]
    names = [name for group in groups for name in group]
    expect_distinct(names)
    keys = matching(names, weights.keys())
    if missing := set(names) - keys.keys():
        raise ValueError(f"the model has no weights for the optimizer's {listed(missing)}")
    for key in keys.values():
        check_supported(key, weights[key])
    return [{keys[name]: number for name, number in group.items()} for group in groups]


def latest_step(state_dict: StateDict) -> int | None:
    """The largest step count, if the optimizer counts steps."""
    states = state_dict["state"].values()
    return max((int(state["step"]) for state in states if "step" in state), default=None)


def _types_of(own: dict[str, int], state_dict: StateDict, weights: Weights) -> set[torch.dtype]:
    """The types of a group's parameters that have stepped, or of all if none has."""
    # Saved weights may have lost the live parameter's type. Its state has not.
    layouts = (arrays.layout_in(state_dict["state"].get(number, {})) for number in own.values())
    stepped = {layout.dtype for layout in layouts if layout is not None}
    return stepped or {weights[key].dtype for key in own}


def _loss_scale(scaler: StateDict | None) -> dict[str, Any] | None:
    # A scaler that is not enabled has an empty state.
    if not scaler:
        return None
    _check_scale(scaler["scale"])
    return {"scale": float(scaler["scale"]), "clean_steps": int(scaler["_growth_tracker"])}


def _check_scale(scale: float) -> None:
    limits = torch.finfo(torch.float32)
    if not limits.tiny <= scale <= limits.max:
        raise ValueError(f"the loss scale is {scale}, which is not positive and normal in f32")


def _record(name: str, group: str, shape: list[int], held: dict[str, Array]) -> dict[str, Any]:
    """What the manifest says of a tensor with these arrays."""
    record = {"name": name, "group": group, "start": 0, "total": math.prod(shape), "shape": shape}
    described = {
        key: {"len": array.length, "extent": array.extent}
        for key, array in held.items()
        if array.extent != format.ELEMENT
    }
    return record | ({"arrays": described} if described else {})


def write(
    state_dict: StateDict,
    weights: Weights,
    path: PathLike,
    *,
    owned: bool = True,
    scaler: StateDict | None = None,
    metadata: Mapping[str, str] | None = None,
    steps: int | None = None,
) -> None:
    """Write a checkpoint. `owned` says whether cubestep will own the weights, and so needs them.

    `scaler` is the state dict of a `GradScaler`. `steps` counts the training loop's steps, skipped
    ones included. It becomes the step count of SGD and Muon, which PyTorch does not keep.
    """
    metadata = dict(metadata or {})
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)) or key == extras.KEY:
            raise ValueError(f"the metadata {key!r} is reserved, or is not text")
    labels, memberships = group_names(state_dict), members_in(state_dict, weights)
    plain = plain_names(weights)
    expect_distinct(plain[key] for group in memberships for key in group)

    groups, tensors, carried, rounded = [], [], {}, []
    counts: dict[str, int] = {}
    entries: dict[str, Array] = {}
    for label, group, own in zip(labels, state_dict["param_groups"], memberships, strict=True):
        rule = rule_of(group)
        chosen = settings.to_cubestep(label, rule, group, _types_of(own, state_dict, weights))
        groups.append({"name": label, "rule": rule, "settings": chosen})
        carried[label] = extras.of_group(label, rule, group)
        for key, number in own.items():
            name, like, state = plain[key], weights[key], state_dict["state"].get(number, {})
            step, held = arrays.to_cubestep(name, rule, group, state, like, steps or 0)
            record = _record(name, label, real_shape(like), held)
            tensors.append(record | {"holder": "owned" if owned else "adopted"})
            if owned:
                held[format.WEIGHTS] = Array(record["total"], partial(flat, like))
            counts[f"{name}/{format.STEP}"] = step
            entries |= {f"{name}/{array}": values for array, values in held.items()}
            if like.dtype in (torch.float64, torch.complex128):
                rounded.append(name)
    if rounded:
        warn(f"{listed(rounded)} are rounded from float64 to float32, the widest type of cubestep")

    manifest = {
        "groups": groups,
        "tensors": tensors,
        "loss_scale": _loss_scale(scaler),
        "skipped_steps": max((steps or 0) - max(counts.values(), default=0), 0),
    }
    write_file(Path(path), manifest, counts, entries, metadata | extras.pack(carried, scaler))


@dataclass
class Restored:
    """A checkpoint in PyTorch's terms. It is known to fit, and nothing has changed yet."""

    state_dict: StateDict
    #: The new values of the weights, where the checkpoint has them.
    weights: dict[str, torch.Tensor]
    #: The checkpoint's tensor for each of the optimizer's weights.
    tensors: dict[str, SavedTensor]
    #: The keys of a `GradScaler`'s state dict that the checkpoint has.
    scaler: StateDict
    metadata: dict[str, str]
    #: The largest step count, and the steps that were skipped besides.
    steps: int
    skipped_steps: int

    def take_labels_from(self, groups: list[StateDict]) -> None:
        """Undo the keys that were added to `groups` for the conversion. PyTorch would keep them."""
        for new, old in zip(self.state_dict["param_groups"], groups, strict=True):
            # NAdam and RAdam have that key as a setting, which the checkpoint decides.
            for key in {"param_names", "name", DECOUPLED} - RULES[family_of(old)].defaults.keys():
                if key in old:
                    new[key] = old[key]
                else:
                    new.pop(key, None)

    def scaler_state(self, old: StateDict | None) -> StateDict | None:
        """The new state of a scaler, or `None` if it is to stay as it is."""
        if not (old and self.scaler):
            return None
        new = old | self.scaler
        # PyTorch grows the scale only when the count meets the interval exactly.
        return new | {"_growth_tracker": min(new["_growth_tracker"], new["growth_interval"] - 1)}


def _expect_groups(checkpoint: Checkpoint, template: StateDict, in_use: set[str]) -> None:
    """Check that both sides have the same groups. One with no tensors need not be in both."""
    found = {tensor.group for tensor in checkpoint.tensors.values()}
    rules = {label: own.rule for label, own in checkpoint.groups.items() if label in found}
    for label, rule in rules.items():
        if rule not in RULES:
            raise ValueError(f"group {label!r} has the rule {rule}, which torch.optim lacks")
    families = {"adam" if rule == "adamw" else rule for rule in rules.values()}
    if len(families) > 1 and families - set(map(family_of, template["param_groups"])):
        raise ValueError(
            f"the checkpoint has the rules {listed(set(rules.values()))}, and PyTorch needs an "
            "optimizer for each: pass a list of them, or --optimizer-key for each"
        )
    expect_names("groups", found, in_use)


def restore(checkpoint: Checkpoint, template: StateDict, weights: Weights) -> Restored:
    """Fit a checkpoint to the groups of `template`, and to the layouts of `weights`."""
    labels, memberships = group_names(template), members_in(template, weights)
    in_use = {label for label, own in zip(labels, memberships, strict=True) if own}
    _expect_groups(checkpoint, template, in_use)
    keys = [key for own in memberships for key in own]
    theirs = matching(keys, checkpoint.tensors.keys())
    carried, scaler = extras.unpack(checkpoint.metadata)

    state_dict: StateDict = {"state": {}, "param_groups": []}
    loaded, tensors = {}, {}
    for label, old, own in zip(labels, template["param_groups"], memberships, strict=True):
        saved_group, rule = checkpoint.groups.get(label), rule_of(old)
        if saved_group is not None and saved_group.rule == rule:
            types = {weights[key].dtype for key in own}
            group = settings.to_torch(label, old, saved_group, carried.get(label, {}), types)
        elif own:
            found = saved_group.rule if saved_group else "missing"
            is_assumed = {found, rule} == {"adam", "adamw"} and DECOUPLED not in old
            advice = f": pass --rule {found} if it is that in PyTorch too" if is_assumed else ""
            raise ValueError(f"group {label!r} is {found}, not {rule}{advice}")
        else:
            group = dict(old)
        state_dict["param_groups"].append(group)

        names = {name for name, tensor in checkpoint.tensors.items() if tensor.group == label}
        expect_names(f"tensors of group {label!r}", names, {theirs.get(key, key) for key in own})
        for key, number in own.items():
            saved = tensors[key] = checkpoint.tensors[theirs.get(key, key)]
            if state := arrays.to_torch(saved, rule, group, weights[key]):
                state_dict["state"][number] = state
            if (values := saved.weights()) is not None:
                loaded[key] = shaped(values, weights[key])

    if checkpoint.loss_scale is not None:
        scale, clean_steps = checkpoint.loss_scale
        _check_scale(scale)
        scaler |= {"scale": scale, "_growth_tracker": clean_steps}
    return Restored(
        state_dict=state_dict,
        weights=loaded,
        tensors=tensors,
        scaler=scaler if checkpoint.loss_scale is not None else {},
        metadata={key: value for key, value in checkpoint.metadata.items() if key != extras.KEY},
        steps=max((tensor.step for tensor in checkpoint.tensors.values()), default=0),
        skipped_steps=checkpoint.skipped_steps,
    )


def read(path: PathLike, template: StateDict, weights: Weights) -> tuple[StateDict, Weights]:
    """The checkpoint as a state dict with `template`'s groups, and the weights that it holds."""
    restored = restore(open_checkpoint(Path(path)), template, weights)
    warn_of_average(restored.tensors)
    return restored.state_dict, restored.weights
