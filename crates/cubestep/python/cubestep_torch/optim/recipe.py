"""An optimizer for a whole model, from a recipe."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ..rules import StateDict
from . import choices, native
from .base import Optimizer
from .binding import plain

_EMBEDDINGS = (torch.nn.Embedding, torch.nn.EmbeddingBag)
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
_TRANSPOSED = (torch.nn.ConvTranspose1d, torch.nn.ConvTranspose2d, torch.nn.ConvTranspose3d)


class RecipeOptimizer(Optimizer):
    """Each group names its "rule", and lists the keys that are that rule's "settings"."""

    def setting_names(self, group: StateDict) -> Collection[str]:
        if not group.keys() >= {"rule", "settings"}:
            raise ValueError("a group of a recipe's optimizer needs a rule: copy one of its groups")
        return ["rule", *group["settings"]]

    def rule_of(self, index: int, dtype: torch.dtype) -> tuple[str, StateDict]:
        group = self.param_groups[index]
        return group["rule"], {name: plain(group[name]) for name in group["settings"]}


def _described(model: torch.nn.Module) -> dict[torch.Tensor, StateDict]:
    """Each parameter that trains, with all its names and the kind of its layer."""
    described: dict[torch.Tensor, StateDict] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for own, parameter in module.named_parameters(path, recurse=False, remove_duplicate=False):
            if not parameter.requires_grad:
                continue
            first = {"name": own, "aliases": [], "shape": list(parameter.shape), "layer": None}
            tensor = described.setdefault(parameter, first)
            if tensor is not first:
                tensor["aliases"].append(own)
            if isinstance(module, _EMBEDDINGS):
                tensor["layer"] = "embedding"
            elif isinstance(module, _CONVOLUTIONS) and parameter.ndim > 2:
                tensor["layer"] = "convolution"
            elif isinstance(module, _TRANSPOSED) and parameter.ndim > 2:
                tensor["layer"] = "transposed_convolution"
    return described


def _group_of(settings: StateDict) -> StateDict:
    """The keys of a parameter group, from what the recipe has chosen for a tensor."""
    ((rule, own),) = settings["rule"].items()
    precision = settings["precision"]
    return {
        **own,
        "name": settings["group"],
        "rule": rule,
        "settings": list(own),
        "moments": precision["moments"],
        "rounding": precision["rounding"],
        "f32_below": precision["f32_below"],
        "state_on_host": precision["on_host"],
        "average": settings["average"],
        "layout": settings["layout"],
    }


def from_recipe(model: torch.nn.Module, recipe: Mapping[str, Any], **options: Any) -> Optimizer:
    """An optimizer for each parameter of `model` that requires a gradient.

    `recipe` is a recipe's JSON, as `docs/recipes.md` has it, and means what it does in Rust.
    `options` are the keyword arguments of the other optimizers, and override the recipe.
    """
    if unknown := options.keys() - choices.OPTIONS:
        raise TypeError(f"from_recipe() got an unexpected keyword argument {min(unknown)!r}")
    described = _described(model)
    resolved = json.loads(native.resolve(json.dumps(recipe), json.dumps([*described.values()])))
    of_recipe = dict(recipe.get("options", {}))
    if of_recipe.get("loss_scale") is not None:
        raise ValueError("the recipe has a loss_scale: use torch.amp.GradScaler in its place")
    # Only a step that measures its gradients can skip.
    max_norm = of_recipe.get("max_grad_norm")
    if max_norm is None and of_recipe.get("skip_nonfinite"):
        max_norm = "inf"
    of_recipe["max_grad_norm"] = None if max_norm is None else float(max_norm)

    members = defaultdict(list)
    overrides = {key: options[key] for key in choices.CHOICES & options.keys()}
    for (parameter, tensor), settings in zip(described.items(), resolved, strict=True):
        members[json.dumps(_group_of(settings) | overrides)].append((tensor["name"], parameter))
    groups = [json.loads(group) | {"params": named} for group, named in members.items()]
    kept = {key: of_recipe[key] for key in choices.OPTIONS & of_recipe.keys()}
    # Trainers look for the rate among the defaults.
    defaults = {"lr": groups[0]["lr"]} if groups else {}
    return RecipeOptimizer(groups, defaults, **kept | options)
