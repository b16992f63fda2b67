"""Finds the settings of a PyTorch group in a checkpoint, whose groups may be others.

PyTorch has one rate for each group, and cubestep has a further factor for each tensor. So a group
is matched by its tensors, and all of them must have the same rule and settings in the checkpoint.
"""

import math
from collections.abc import Mapping
from typing import Any

from . import settings
from .errors import listed
from .reader import Checkpoint, SavedTensor
from .rules import RULES, StateDict, family_of, rule_of


def expect_rules(checkpoint: Checkpoint, template: StateDict) -> None:
    """Check that PyTorch has the checkpoint's rules, and an optimizer for each."""
    rules = set()
    for label in sorted({tensor.group for tensor in checkpoint.tensors.values()}):
        if label not in checkpoint.groups:
            raise ValueError(f"the checkpoint has tensors of a group {label!r} that it lacks")
        rule = checkpoint.groups[label].rule
        if rule not in RULES:
            raise ValueError(f"group {label!r} has the rule {rule}, which torch.optim lacks")
        rules.add(rule)
    families = {"adam" if rule == "adamw" else rule for rule in rules}
    if len(families) > 1 and families - set(map(family_of, template["param_groups"])):
        raise ValueError(
            f"the checkpoint has the rules {listed(rules)}, and PyTorch needs an optimizer for "
            "each: pass a list of them, or --optimizer-key for each"
        )


def settings_for(
    label: str, group: StateDict, tensors: Mapping[str, SavedTensor], checkpoint: Checkpoint
) -> dict[str, Any] | None:
    """The one set of settings of a group's `tensors`, or `None` if the checkpoint has none."""
    rule = rule_of(group)
    if not tensors:
        namesake = checkpoint.groups.get(label)
        if namesake is None or namesake.rule != rule:
            return None
        return settings.in_torch_terms(label, namesake, is_transposed=None)

    each = {}
    for key, tensor in tensors.items():
        saved = checkpoint.groups[tensor.group]
        if saved.rule != rule:
            raise ValueError(
                f"in the checkpoint, {key!r} of group {tensor.group!r} is {saved.rule}, not {rule}"
                + settings.advice_on_rule(group, saved.rule)
            )
        if tensor.has_several_matrices:
            raise ValueError(
                f"{key!r} was trained as a stack or in blocks, and PyTorch's Muon would take it "
                "for one matrix: restore it without them, with keep_settings, and save it again"
            )
        own = settings.in_torch_terms(tensor.group, saved, is_transposed=tensor.is_transposed)
        # At a rate of 0, only the factor shows that two tensors will have different rates.
        factor = None if own["lr"] else tensor.lr_factor
        each[key] = own | {"lr": own["lr"] * tensor.lr_factor, "lr_factor": factor}

    first = next(iter(each.values()))
    for setting, value in first.items():
        others = [key for key, own in each.items() if not _is_same(own[setting], value)]
        if others:
            raise ValueError(
                f"PyTorch's group {label!r} can have only one {setting}, and the checkpoint has "
                f"{value} for {next(iter(each))!r} but {each[others[0]][setting]} for "
                f"{others[0]!r}: move {listed(others)} to groups of their own"
            )
    del first["lr_factor"]
    return first


def _is_same(one: object, other: object) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        # One rate may be two products, which round differently.
        return math.isclose(one, other, rel_tol=1e-12)
    return one == other


def same_group(tensors: Mapping[str, SavedTensor], checkpoint: Checkpoint) -> str | None:
    """The checkpoint's group that has just these tensors, if there is one."""
    labels = {tensor.group for tensor in tensors.values()}
    count = sum(tensor.group in labels for tensor in checkpoint.tensors.values())
    return labels.pop() if len(labels) == 1 and count == len(tensors) else None
