"""Converts between an optimizer's state dict, whose parameters have names, and a checkpoint."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import extras, format
from .errors import listed, warn
from .names import expect_distinct, expect_names, matching, members, plain_names
from .reader import MAX_STEP, Checkpoint, SavedGroup, SavedTensor, open_checkpoint
from .rules import (
    DECOUPLED,
    DEFAULTS,
    StateDict,
    group_names,
    in_type_of,
    moments_of,
    rule_of,
    settings_of,
)
from .tensors import Weights, check_supported, flat, real_shape, shaped, state_like
from .writer import Array, write_file

PathLike = str | os.PathLike[str]

_KNOWN_STATE = {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"}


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


def _step_of(name: str, state: StateDict, moments: list[str], shape: torch.Size, steps: int) -> int:
    """Check the state of one parameter, and return its step count. SGD has taken `steps`."""
    if unknown := state.keys() - _KNOWN_STATE:
        raise ValueError(f"{name!r} has the state {listed(unknown)}, unlike AdamW, Adam and SGD")
    for moment in moments if state else []:
        if moment not in state:
            raise ValueError(f"the state of {name!r} has no {moment}")
        found = state[moment]
        if found.shape != shape:
            raise ValueError(f"{moment} of {name!r} is {list(found.shape)}, not {list(shape)}")
        if not (found.is_floating_point() or found.is_complex()):
            raise ValueError(f"{moment} of {name!r} is {found.dtype}, not floating point")
    # A count of 0 makes cubestep start SGD's momentum afresh, as a missing buffer does in PyTorch.
    step = int(state.get("step", max(steps, 1) if state else 0 if moments else steps))
    if not 0 <= step <= MAX_STEP:
        raise ValueError(f"the step count of {name!r} is {step}")
    return step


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
    ones included. It becomes SGD's step count, which PyTorch does not keep.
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
    arrays: dict[str, Array] = {}
    for label, group, own in zip(labels, state_dict["param_groups"], memberships, strict=True):
        rule = rule_of(group)
        groups.append({"name": label, "rule": rule, "settings": settings_of(label, rule, group)})
        carried[label], moments = extras.of_group(label, rule, group), moments_of(group)
        for key, number in own.items():
            name, like, shape = plain[key], weights[key], real_shape(weights[key])
            size = math.prod(shape)
            tensors.append(
                {"name": name, "group": label, "start": 0, "total": size, "shape": shape}
                | {"holder": "owned" if owned else "adopted"}
            )
            # PyTorch has no state for a parameter that never had a gradient, such as a frozen one.
            state = {k: v for k, v in state_dict["state"].get(number, {}).items() if v is not None}
            counts[f"{name}/{format.STEP}"] = _step_of(name, state, moments, like.shape, steps or 0)
            zeros = partial(torch.zeros, size, dtype=torch.float32, device="cpu")
            for moment in moments:
                values = partial(flat, state[moment]) if state else zeros
                arrays[f"{name}/{moment}"] = Array(size, values)
            if owned:
                arrays[f"{name}/{format.WEIGHTS}"] = Array(size, partial(flat, like))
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
    write_file(Path(path), manifest, counts, arrays, metadata | extras.pack(carried, scaler))


@dataclass
class Restored:
    """A checkpoint in PyTorch's terms. It is known to fit, and nothing has changed yet."""

    state_dict: StateDict
    #: The new values of the weights, where the checkpoint has them.
    weights: dict[str, torch.Tensor]
    #: The keys of a `GradScaler`'s state dict that the checkpoint has.
    scaler: StateDict
    metadata: dict[str, str]
    #: The largest step count, and the steps that were skipped besides.
    steps: int
    skipped_steps: int

    def take_labels_from(self, groups: list[StateDict]) -> None:
        """Undo the keys that were added to `groups` for the conversion. PyTorch would keep them."""
        for new, old in zip(self.state_dict["param_groups"], groups, strict=True):
            for key in ("param_names", "name", DECOUPLED):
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


def _group(label: str, old: StateDict, saved: SavedGroup, carried: StateDict) -> StateDict:
    """The group `old`, with the checkpoint's settings."""
    known = DEFAULTS[saved.rule].keys()
    # As in cubestep, an unknown key beside a missing one is taken for a misspelling.
    if saved.settings.keys() - known and known - saved.settings.keys():
        raise ValueError(f"group {label!r} has the unknown {listed(saved.settings.keys() - known)}")
    # A tensor of the optimizer's own is already on the right device.
    group = old | carried | {key: old[key] for key in known if extras.holds_tensor(old.get(key))}
    settings = settings_of(label, saved.rule, saved.settings)
    return group | {key: in_type_of(group.get(key), value) for key, value in settings.items()}


def _state(saved: SavedTensor, group: StateDict, like: torch.Tensor) -> StateDict:
    """The state of one parameter. It is empty if PyTorch's would be."""
    name, shape, moments = saved.name, real_shape(like), moments_of(group)
    if saved.total != math.prod(shape):
        raise ValueError(f"{name!r} has {saved.total} elements, not {math.prod(shape)}")
    if saved.shape not in (None, shape):
        raise ValueError(f"{name!r} has the shape {saved.shape} in the file, not {shape}")
    if unknown := saved.arrays.keys() - {*moments, format.WEIGHTS, format.MASTER}:
        raise ValueError(f"{name!r} has the arrays {listed(unknown)}, which its rule does not")
    state = {moment: state_like(saved.array(moment), like) for moment in moments}
    if saved.step == 0:
        return {}
    if "betas" not in group:
        return state
    dtype = torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32
    return {"step": torch.tensor(saved.step, dtype=dtype, device="cpu")} | state


def restore(checkpoint: Checkpoint, template: StateDict, weights: Weights) -> Restored:
    """Fit a checkpoint to the groups of `template`, and to the layouts of `weights`."""
    labels, memberships = group_names(template), members_in(template, weights)
    # A group with no tensors need not be in both.
    in_use = {label for label, own in zip(labels, memberships, strict=True) if own}
    expect_names("groups", {tensor.group for tensor in checkpoint.tensors.values()}, in_use)
    keys = [key for own in memberships for key in own]
    theirs = matching(keys, checkpoint.tensors.keys())
    carried, scaler = extras.unpack(checkpoint.metadata)

    state_dict: StateDict = {"state": {}, "param_groups": []}
    loaded = {}
    for label, old, own in zip(labels, template["param_groups"], memberships, strict=True):
        saved_group, rule = checkpoint.groups.get(label), rule_of(old)
        if saved_group is not None and saved_group.rule == rule:
            group = _group(label, old, saved_group, carried.get(label, {}))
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
            saved = checkpoint.tensors[theirs.get(key, key)]
            if state := _state(saved, group, weights[key]):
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
        scaler=scaler if checkpoint.loss_scale is not None else {},
        metadata={key: value for key, value in checkpoint.metadata.items() if key != extras.KEY},
        steps=max((tensor.step for tensor in checkpoint.tensors.values()), default=0),
        skipped_steps=checkpoint.skipped_steps,
    )


def read(path: PathLike, template: StateDict, weights: Weights) -> tuple[StateDict, Weights]:
    """The checkpoint as a state dict with `template`'s groups, and the weights that it holds."""
    restored = restore(open_checkpoint(Path(path)), template, weights)
    return restored.state_dict, restored.weights
