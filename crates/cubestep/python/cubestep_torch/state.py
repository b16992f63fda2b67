"""Converts between an optimizer's state dict, whose parameters have names, and a checkpoint."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import arrays, extras, format, grouping, settings
from .average import Average, has_started, stored, warn_of_average
from .errors import listed, warn
from .foreign import expect_known_keys, expect_known_parts
from .layout import BURN_KEY, Layout, Rename
from .names import expect_distinct, expect_names, matching, members, plain_names
from .reader import SavedTensor, open_checkpoint
from .rules import DECOUPLED, RULES, StateDict, family_of, group_names, moments_of, rule_of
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
    groups = [group for group in state_dict["param_groups"] if group["params"]]
    if not any(RULES[family_of(group)].counts_steps for group in groups):
        return None
    states = state_dict["state"].values()
    return max((int(state["step"]) for state in states if "step" in state), default=0)


def _may_have_stepped(state_dict: StateDict) -> bool:
    """SGD with no momentum has no state to show its steps."""
    return bool(state_dict["state"]) or not all(map(moments_of, state_dict["param_groups"]))


def expect_pytorchs(state_dict: StateDict, ignored: Collection[str]) -> None:
    """Refuse a state dict that shows signs of another library's optimizer."""
    expect_known_parts(state_dict, ignored)
    for label, group in zip(group_names(state_dict), state_dict["param_groups"], strict=True):
        expect_known_keys(label, family_of(group), group, ignored)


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
    average: Weights | None = None,
    ignore_keys: Collection[str] = (),
) -> None:
    """Write a checkpoint. `owned` says whether cubestep will own the weights, and so needs them.

    `scaler` is the state dict of a `GradScaler`. `steps` counts the training loop's steps, skipped
    ones included. It becomes the step count of SGD and Muon, which PyTorch does not keep.
    `average` is the state dict of a second model, which holds an average of the weights.
    `ignore_keys` are the keys that your program added to the groups.
    """
    expect_pytorchs(state_dict, ignore_keys)
    write_state(
        state_dict,
        weights,
        path,
        owned=owned,
        scaler=scaler,
        metadata=metadata or {},
        steps=steps,
        average=None if average is None else Average.of(average),
    )


def write_state(
    state_dict: StateDict,
    weights: Weights,
    path: PathLike,
    *,
    owned: bool,
    scaler: StateDict | None,
    metadata: Mapping[str, str],
    steps: int | None,
    average: Average | None,
) -> None:
    """`write`, for a state dict that is known to be of one of PyTorch's own optimizers."""
    # Burn's notes would describe another layout than this file's.
    metadata = {key: value for key, value in metadata.items() if key != BURN_KEY}
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)) or key == extras.KEY:
            raise ValueError(f"the metadata {key!r} is reserved, or is not text")
    labels, memberships = group_names(state_dict), members_in(state_dict, weights)
    plain = plain_names(weights)
    expect_distinct(plain[key] for group in memberships for key in group)

    averages = {}
    if average is not None and average.count != 0:
        trained = [key for group in memberships for key in group]
        keys = average.keys_for(weights, trained)
        averages = {key: average.weights[keys[key]] for key in trained}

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
            if key in averages:
                held[format.AVERAGE] = Array(record["total"], partial(stored, averages[key]))
            counts[f"{name}/{format.STEP}"] = step
            entries |= {f"{name}/{array}": values for array, values in held.items()}
            if like.dtype in (torch.float64, torch.complex128):
                rounded.append(name)
    if rounded:
        warn(f"{listed(rounded)} are rounded from float64 to float32, the widest type of cubestep")

    largest = max(counts.values(), default=0)
    manifest = {
        "groups": groups,
        "tensors": tensors,
        "loss_scale": _loss_scale(scaler),
        "skipped_steps": max((steps or 0) - largest, 0),
    }
    has_count = steps is not None or latest_step(state_dict) is not None
    metadata |= extras.pack(
        carried,
        scaler,
        is_uncounted=not has_count and _may_have_stepped(state_dict),
        unaveraged_steps=largest - average.count if average and average.count else 0,
    )
    write_file(Path(path), manifest, counts, entries, metadata)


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
    #: Whether `steps` counts from the start of the run.
    is_counted: bool
    #: The steps before the average's first update.
    unaveraged_steps: int

    def average_count(self) -> int:
        """The `n_averaged` of an `AveragedModel` that holds the checkpoint's average."""
        return max(self.steps - self.unaveraged_steps, 1) if has_started(self.tensors) else 0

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


def restore(layout: Layout, template: StateDict) -> Restored:
    """Fit a checkpoint to the groups of `template`, and to the model of `layout`."""
    checkpoint = layout.checkpoint
    weights = layout.weights
    labels = group_names(template)
    memberships = members_in(template, weights)
    grouping.expect_rules(checkpoint, template)
    numbers = {key: number for own in memberships for key, number in own.items()}
    tensors = layout.tensors(list(numbers))
    idle = {key for key in layout.frozen() if not template["state"].get(numbers.get(key))}
    expected = numbers.keys() - (idle - tensors.keys())
    advice = ". If only the names differ, pass --rename OLD=NEW (rename= in Python)"
    expect_names("tensors", set(tensors), expected, advice)
    carried = extras.unpack(checkpoint.metadata)

    state_dict: StateDict = {"state": {}, "param_groups": []}
    loaded = {}
    for label, old, own in zip(labels, template["param_groups"], memberships, strict=True):
        held = {key: tensors[key] for key in own if key in tensors}
        group = dict(old)
        if (found := grouping.settings_for(label, old, held, checkpoint)) is not None:
            source = grouping.same_group(held, checkpoint) if held else label
            types = {weights[key].dtype for key in own}
            own_extras = {} if source is None else carried.groups.get(source, {})
            group = settings.to_torch(label, old, found, own_extras, types)
        state_dict["param_groups"].append(group)
        for key, saved in held.items():
            if state := arrays.to_torch(saved, rule_of(old), group, weights[key]):
                state_dict["state"][own[key]] = state
            if (values := saved.weights()) is not None:
                loaded[key] = shaped(values, weights[key])

    scaler = {}
    if checkpoint.loss_scale is not None:
        scale, clean_steps = checkpoint.loss_scale
        _check_scale(scale)
        scaler = carried.scaler | {"scale": scale, "_growth_tracker": clean_steps}
    own_keys = (extras.KEY, BURN_KEY)
    return Restored(
        state_dict=state_dict,
        weights=loaded,
        tensors=tensors,
        scaler=scaler,
        metadata={key: value for key, value in checkpoint.metadata.items() if key not in own_keys},
        steps=max((tensor.step for tensor in tensors.values()), default=0),
        skipped_steps=checkpoint.skipped_steps,
        is_counted=not carried.is_uncounted,
        unaveraged_steps=carried.unaveraged_steps,
    )


def read(
    path: PathLike,
    template: StateDict,
    weights: Weights,
    *,
    transpose: Sequence[str] | None = None,
    rename: Rename | None = None,
    ignore_keys: Collection[str] = (),
) -> tuple[StateDict, Weights]:
    """The checkpoint as a state dict with `template`'s groups, and the weights that it holds."""
    expect_pytorchs(template, ignore_keys)
    restored = restore(Layout(open_checkpoint(Path(path)), weights, transpose, rename), template)
    warn_of_average(restored.tensors)
    return restored.state_dict, restored.weights
