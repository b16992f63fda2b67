#!/usr/bin/env python3
"""Runs a small fine-tuning in PyTorch, and writes fine_tuning.json beside this file.

It has a rate for each layer, no decay on biases, Muon, micro-batches, clipping, a schedule and an
average. The adapters' tests repeat it.
"""

import json
import math
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

PEAK, WARM_UP, STEPS, MICRO_BATCHES = 0.02, 3, 12, 2
FACTORS = {"embed": 0.25, "layers.0": 0.5}


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(10, 8)
        self.layers = nn.ModuleList([nn.Linear(8, 16), nn.Linear(16, 12)])
        self.head = nn.Linear(12, 3)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = torch.tanh(layer(hidden))
        outputs: Tensor = self.head(hidden)
        return outputs


def schedule(step: int) -> float:
    if step < WARM_UP:
        return step / WARM_UP
    return 0.5 * (1 + math.cos(math.pi * (step - WARM_UP) / (STEPS - WARM_UP)))


def optimizers_of(model: Model) -> list[torch.optim.Optimizer]:
    hidden: list[dict[str, object]] = []
    others: list[dict[str, object]] = []
    for name, parameter in model.named_parameters():
        group: dict[str, object] = {
            "params": [parameter],
            "lr": PEAK * FACTORS.get(name.rpartition(".")[0], 1.0),
            "weight_decay": 0.1 if parameter.ndim > 1 else 0.0,
        }
        is_hidden = name.startswith("layers.") and parameter.ndim > 1
        (hidden if is_hidden else others).append(group)
    return [torch.optim.Muon(hidden, adjust_lr_fn="match_rms_adamw"), torch.optim.AdamW(others)]


def numbers(tensor: Tensor) -> list[float]:
    return [float(f"{value:.9g}") for value in tensor.detach().flatten().tolist()]


def tensors_of(model: nn.Module) -> dict[str, list[float]]:
    return {name: numbers(parameter) for name, parameter in model.named_parameters()}


def main() -> None:
    torch.manual_seed(0)
    model = Model()
    start = tensors_of(model)
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    optimizers = optimizers_of(model)
    schedulers = [torch.optim.lr_scheduler.LambdaLR(own, schedule) for own in optimizers]
    steps = []
    for _ in range(STEPS):
        batches = [(torch.randint(10, (8,)), torch.randn(8, 3)) for _ in range(MICRO_BATCHES)]
        steps.append([{"tokens": x.tolist(), "targets": numbers(y)} for x, y in batches])
        model.zero_grad()
        for tokens, targets in batches:
            nn.functional.mse_loss(model(tokens), targets).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        # PyTorch's Muon iterates in bf16, whose error would hide a small fault.
        with patch.object(Tensor, "bfloat16", Tensor.clone):
            for optimizer in optimizers:
                optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
        averaged.update_parameters(model)
    run = {
        "start": start,
        "steps": steps,
        "weights": tensors_of(model),
        "averages": tensors_of(averaged.module),
    }
    Path(__file__).with_name("fine_tuning.json").write_text(json.dumps(run) + "\n")


if __name__ == "__main__":
    main()
