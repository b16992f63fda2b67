"""DDP and FSDP2, on two ranks of the CPU."""

from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as ranks
import torch.distributed.checkpoint as checkpoint
from runs import close, random, same_bits
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from cubestep_torch import optim


def network() -> torch.nn.Module:
    torch.manual_seed(0)
    # The last layer has too few rows for both ranks.
    return torch.nn.Sequential(torch.nn.Linear(8, 33), torch.nn.Tanh(), torch.nn.Linear(33, 1))


def sharded() -> torch.nn.Module:
    model = network()
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    return model


def train(model: torch.nn.Module, optimizer: Any, steps: range, rows: slice) -> None:
    for step in steps:
        optimizer.zero_grad()
        model(random(step, (4, 8))[rows]).square().mean().backward()
        if not isinstance(optimizer, optim.Optimizer):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


def whole(model: torch.nn.Module) -> list[torch.Tensor]:
    return [own.full_tensor() for own in model.parameters()]


def state_of(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))


def on_rank(rank: int, folder: Path) -> None:
    ranks.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    own = slice(2 * rank, 2 * rank + 2)
    settings = {"lr": 0.01, "eps": 0.01}
    alone = network()
    train(alone, torch.optim.AdamW(alone.parameters(), **settings), range(6), slice(4))

    replicated = torch.nn.parallel.DistributedDataParallel(network(), gradient_as_bucket_view=True)
    train(
        replicated,
        optim.AdamW(replicated.parameters(), **settings, max_grad_norm=0.1),
        range(6),
        own,
    )
    close(list(replicated.parameters()), list(alone.parameters()))

    first = sharded()
    optimizer = optim.AdamW(first.parameters(), **settings, max_grad_norm=0.1)
    train(first, optimizer, range(3), own)
    checkpoint.save(state_of(first, optimizer), checkpoint_id=folder / "saved")
    train(first, optimizer, range(3, 6), own)
    close(whole(first), list(alone.parameters()))

    for kind, options in [(optim.AdamW, {"max_grad_norm": 0.1}), (torch.optim.AdamW, {})]:
        second = sharded()
        resumed = kind(second.parameters(), **options)
        state = state_of(second, resumed)
        checkpoint.load(state, checkpoint_id=folder / "saved")
        set_state_dict(
            second, resumed, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        train(second, resumed, range(3, 6), own)
        (same_bits if options else close)(whole(second), whole(first))

    with pytest.raises(ValueError, match="'0.weight' is sharded over the ranks"):
        train(first, optim.Adafactor(first.named_parameters()), range(1), own)
    with pytest.raises(RuntimeError, match="several ranks"):
        train(alone, optim.SGD(alone.parameters(), step_in_backward=True), range(1), own)
    with pytest.raises(ValueError, match="max_grad_norm is for the whole optimizer"):
        ZeroRedundancyOptimizer(list(alone.parameters()), optim.AdamW, max_grad_norm=1.0)
    ranks.destroy_process_group()


def test_replicas_and_shards_follow_one_process_and_resume(tmp_path: Path) -> None:
    torch.multiprocessing.spawn(on_rank, (tmp_path,), nprocs=2)
