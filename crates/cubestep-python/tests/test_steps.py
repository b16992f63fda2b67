"""What a training loop does to an optimizer and to its parameters."""

import copy
import gc
import math
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
from runs import close, copies, give_gradients, parameters, random, same_bits, tensors_of, train
from torch.optim import lr_scheduler

import cubestep_torch
from cubestep_torch import optim
from cubestep_torch.optim.device import Device

Script = Callable[[Any, list[torch.nn.Parameter]], None]


def follows_pytorch(script: Script, device: str) -> None:
    """`script` gets a module of optimizers and some parameters, and may change both."""
    ours, theirs = parameters(device), parameters(device)
    script(optim, ours)
    script(torch.optim, theirs)
    close(ours, theirs)


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_a_scheduler_moves_the_rate_and_the_momentum(name: str, device: str) -> None:
    def script(module: Any, tensors: list[torch.nn.Parameter]) -> None:
        optimizer = getattr(module, name)(tensors, lr=torch.tensor(0.1))
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
        for step in range(7):
            train(optimizer, [step])
            scheduler.step()

    follows_pytorch(script, device)


def test_groups_momentum_and_gradients_may_come_and_go(device: str) -> None:
    def script(module: Any, tensors: list[torch.nn.Parameter]) -> None:
        optimizer = module.SGD(tensors[:2], lr=0.1, dampening=0.5)
        train(optimizer, range(2))
        optimizer.add_param_group({"params": tensors[2:], "lr": 0.3, "momentum": 0.5})
        optimizer.param_groups[0]["momentum"] = 0.9
        train(optimizer, range(2, 4))
        give_gradients(tensors, 4)
        tensors[1].grad = None
        optimizer.step()

    follows_pytorch(script, device)


def test_closures_and_hooks_are_called(device: str) -> None:
    tensors = parameters(device)
    optimizer = optim.AdamW(tensors)
    calls = []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    optimizer.register_state_dict_post_hook(lambda _, own: calls.append(own["state"][0]["step"]))

    def closure() -> float:
        tensors[0].square().sum().backward()
        return 7.0

    assert optimizer.step(closure) == 7.0
    optimizer.state_dict()
    assert calls == ["before", "after", 1.0]


def test_the_data_may_be_replaced_and_lie_in_any_order(device: str) -> None:
    def script(module: Any, tensors: list[torch.nn.Parameter]) -> None:
        tensors[0].data = tensors[0].repeat_interleave(2)[::2]
        optimizer = module.AdamW(tensors, lr=0.1, foreach=False)
        train(optimizer, range(2))
        tensors[1].data = tensors[1].data * 2
        train(optimizer, [2])
        tensors[2].data = tensors[2].data.to(memory_format=torch.channels_last)
        train(optimizer, range(3, 5))

    follows_pytorch(script, device)


def test_a_rule_for_whole_tensors_sees_rows_in_their_order(device: str) -> None:
    def script(module: Any, tensors: list[torch.nn.Parameter]) -> None:
        tensors[1].data = tensors[1].data.T.contiguous().T
        tensors[2].data = tensors[2].data.to(memory_format=torch.channels_last)
        train(module.Adafactor(tensors), range(3))

    follows_pytorch(script, device)


def test_the_state_may_be_changed_replaced_and_removed(device: str) -> None:
    def script(module: Any, tensors: list[torch.nn.Parameter]) -> None:
        optimizer = module.Adam(tensors, lr=0.1)
        train(optimizer, range(2))
        optimizer.state[tensors[0]]["exp_avg"].zero_()
        optimizer.state[tensors[1]]["exp_avg"] = torch.ones_like(tensors[1])
        del optimizer.state[tensors[2]]
        train(optimizer, [2])
        # As a scene of Gaussians grows.
        entries = optimizer.state.pop(tensors[0])
        for key in ("exp_avg", "exp_avg_sq"):
            entries[key] = entries[key].repeat(2)
        tensors[0] = torch.nn.Parameter(tensors[0].detach().repeat(2))
        optimizer.param_groups[0]["params"][0] = tensors[0]
        optimizer.state[tensors[0]] = entries
        train(optimizer, range(3, 5))
        optimizer.state[tensors[1]]["exp_avg"].share_memory_()
        train(optimizer, [5])
        optimizer.state.clear()
        train(optimizer, [6])

    follows_pytorch(script, device)


def test_views_of_one_storage_train_unless_they_overlap(device: str) -> None:
    flat = torch.zeros(9, device=device)
    apart = [torch.nn.Parameter(flat[1:4]), torch.nn.Parameter(flat[4:])]
    train(optim.SGD(apart, lr=1.0), [0])
    same_bits(flat[1:], -torch.cat([own.grad for own in apart]))
    overlapping = [("a", apart[0]), ("b", torch.nn.Parameter(flat[3:6]))]
    with pytest.raises(ValueError, match="'b' overlaps 'a'"):
        train(optim.SGD(overlapping), [0])


def test_autograd_notices_a_graph_from_before_the_step(device: str) -> None:
    tensors = parameters(device)
    loss = tensors[0].square().sum()
    train(optim.AdamW(tensors), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("max_norm", [None, 0.5])
@pytest.mark.parametrize("unscales", [False, True])
def test_a_scaler_and_clipping_act_as_in_pytorch(
    max_norm: float | None, unscales: bool, device: str
) -> None:
    def script(module: Any, tensors: list[torch.nn.Parameter]) -> None:
        is_ours = module is optim
        options = {"max_grad_norm": max_norm} if is_ours else {}
        optimizer = module.SGD(tensors, lr=0.1, momentum=0.9, **options)
        scaler = torch.amp.GradScaler(device, init_scale=256.0)
        for step, factor in enumerate([math.inf, 1.0, math.nan, 2.0]):
            optimizer.zero_grad()
            loss = sum((own * random(step, own.shape, own)).sum() for own in tensors)
            scaler.scale(loss * factor).backward()
            if unscales or not is_ours:
                scaler.unscale_(optimizer)
            if max_norm is not None and not is_ours:
                torch.nn.utils.clip_grad_norm_(tensors, max_norm)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 64.0
        give_gradients(tensors, 9)
        if max_norm is not None and not is_ours:
            torch.nn.utils.clip_grad_norm_(tensors, max_norm)
        optimizer.step()

    follows_pytorch(script, device)


def test_the_summary_has_the_norm_and_the_skip(device: str) -> None:
    tensors = parameters(device)
    optimizer = optim.AdamW(tensors, max_grad_norm=1.0)
    train(optimizer, [0])
    want = torch.nn.utils.get_total_norm([own.grad for own in tensors]).item()
    assert optimizer.summary().norm == pytest.approx(want, rel=1e-5)
    before = copies(tensors)
    tensors[0].grad[0] = math.inf
    optimizer.step()
    assert optimizer.summary().skipped
    same_bits(tensors, before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda own: pickle.loads(pickle.dumps(own))])
def test_a_copy_trains_on_by_itself(clone: Callable[[Any], Any], device: str) -> None:
    optimizer = optim.AdamW(parameters(device, torch.bfloat16), moments="block8", max_grad_norm=1.0)
    train(optimizer, range(2))
    other = clone(optimizer)
    train(optimizer, range(2, 4))
    train(other, range(2, 4))
    same_bits(tensors_of(other), tensors_of(optimizer))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.zeros(2, dtype=torch.float64), "'odd' is torch.float64"),
        (lambda: torch.zeros(2, dtype=torch.complex64), "'odd' is torch.complex64"),
        (lambda: torch.zeros(2, device="meta"), "'odd' is on meta"),
    ],
)
def test_a_tensor_that_cannot_be_stepped_is_named(
    make: Callable[[], torch.Tensor], message: str
) -> None:
    plain, odd = torch.zeros(2, requires_grad=True), make().requires_grad_()
    plain.grad, odd.grad = torch.ones(2), torch.ones_like(odd)
    with pytest.raises(ValueError, match=message):
        optim.AdamW([("plain", plain), ("odd", odd)]).step()
    assert not plain.any()


def test_a_sparse_gradient_is_named(device: str) -> None:
    tensors = parameters(device)
    optimizer = optim.SGD([("words", tensors[1])])
    train(optimizer, [0])
    tensors[1].grad = tensors[1].grad.to_sparse()
    with pytest.raises(ValueError, match="the gradient of 'words' is sparse"):
        optimizer.step()


def test_bad_options_are_refused_at_once() -> None:
    bad: list[dict[str, Any]] = [
        {"moments": "fp8"},
        {"max_grad_norm": -1},
        {"differentiable": True},
    ]
    for options in bad:
        with pytest.raises(ValueError):
            optim.AdamW(parameters("cpu"), **options)
    with pytest.raises(ValueError, match="unknown field"):
        optim.Lion(parameters("cpu"), beta=0.9)


def test_the_memory_is_pytorchs_and_goes_back(device: str) -> None:
    def held() -> int:
        blocks = Device.of(tensors[0].device)._blocks.values()
        return int(torch.cuda.memory_allocated() if device == "cuda" else sum(map(len, blocks)))

    tensors = parameters(device, torch.bfloat16, [(1024, 1024)])
    give_gradients(tensors, 0)
    gc.collect()
    for kind, arrays in [(optim.AdamW, 2), (optim.Muon, 1)]:
        before = held()
        optimizer = kind(tensors)
        optimizer.step()
        # A device keeps a third of a MiB for itself.
        assert held() - before == pytest.approx(arrays * tensors[0].nbytes, abs=400_000)
        del optimizer
        gc.collect()
        assert held() - before <= 400_000


def test_a_forked_worker_neither_hangs_nor_steps() -> None:
    optimizer = optim.SGD(parameters("cpu"))
    train(optimizer, [0])
    if (child := os.fork()) == 0:
        status = 1
        try:
            optimizer.step()
        except RuntimeError as error:
            status = int("forked" not in str(error))
        finally:
            del optimizer
            gc.collect()
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_the_step_keeps_its_place_on_any_stream(device: str) -> None:
    def script(module: Any, tensors: list[torch.nn.Parameter]) -> None:
        optimizer = module.AdamW(tensors, lr=0.1)
        streams = torch.get_device_module(device)
        for step in range(4):
            streams.synchronize()
            with streams.stream(streams.Stream()):
                grads = [random(step, own.shape, own) for own in tensors]
                busy = torch.ones(4096 if device == "cuda" else 4, 4096, device=device)
                late = (busy.T @ busy if device == "cuda" else busy)[0, 0].sign()
                for own, grad in zip(tensors, grads, strict=True):
                    own.grad = grad * late
                optimizer.step()
                tensors[0].data.mul_(0.5)
        streams.synchronize()

    follows_pytorch(script, device)


@pytest.mark.parametrize("kind", [optim.AdamW, optim.NAdam, optim.SGD, optim.Adafactor])
def test_the_converter_saves_and_loads_a_run(kind: Any, device: str, tmp_path: Path) -> None:
    models = [torch.nn.ParameterList(parameters(device)) for _ in range(2)]
    first, second = (kind(model.parameters(), lr=0.01) for model in models)
    train(first, range(3))
    cubestep_torch.save(models[0], first, tmp_path / "saved.safetensors")
    cubestep_torch.load(models[1], second, tmp_path / "saved.safetensors")
    for optimizer in (first, second):
        train(optimizer, range(3, 6))
    same_bits(tensors_of(second), tensors_of(first))


def test_state_whose_data_is_assigned_counts_as_in_pytorch(device: str) -> None:
    runs = [kind(parameters(device)) for kind in (optim.AdamW, torch.optim.AdamW)]
    for optimizer in runs:
        train(optimizer, range(2))
        for entries in optimizer.state.values():
            for name, own in entries.items():
                own.data = torch.zeros_like(own) if name == "exp_avg" else own.data.clone()
        train(optimizer, range(2, 5))
    close(tensors_of(runs[0]), tensors_of(runs[1]))
    close(runs[0].state_dict()["state"], runs[1].state_dict()["state"])


@pytest.mark.parametrize("is_cleared", [False, True])
def test_replacing_the_state_spares_an_earlier_state_dict(is_cleared: bool, device: str) -> None:
    optimizer, other = (optim.AdamW(parameters(device)) for _ in range(2))
    train(optimizer, range(2))
    train(other, range(5, 9))
    earlier = optimizer.state_dict()
    want = copy.deepcopy(earlier)
    if is_cleared:
        optimizer.state.clear()
    else:
        optimizer.load_state_dict(other.state_dict())
    train(optimizer, range(1))
    same_bits(earlier["state"], want["state"])


def test_a_rebuilt_dict_keeps_the_arrays_that_it_cannot_show(device: str) -> None:
    options = {"momentum": 0.9, "moments": "block8", "average": 0.9, "state_on_host": True}
    rebuilt, unbroken = (optim.SGD(parameters(device), **options) for _ in range(2))
    train(unbroken, range(4))
    train(rebuilt, range(2))
    for parameter, entries in list(rebuilt.state.items()):
        rebuilt.state[parameter] = {name: own.clone() for name, own in entries.items()}
    train(rebuilt, range(2, 4))
    same_bits(tensors_of(rebuilt), tensors_of(unbroken))
    same_bits(rebuilt.state_dict()["state"], unbroken.state_dict()["state"])


def test_the_converter_refuses_what_it_would_lose(device: str, tmp_path: Path) -> None:
    model = torch.nn.ParameterList(parameters(device, torch.bfloat16))
    split = optim.AdamW(model.parameters(), rounding="split")
    train(split, range(1))
    with pytest.raises(ValueError, match='rounding="stochastic"'):
        cubestep_torch.save(model, split, tmp_path / "saved.safetensors")
    plain = optim.AdamW(model.parameters(), rounding="stochastic")
    plain.load_state_dict(split.state_dict())
    cubestep_torch.save(model, plain, tmp_path / "saved.safetensors")
    with pytest.raises(ValueError, match="would round the state"):
        cubestep_torch.load(model, plain, tmp_path / "saved.safetensors")


def test_the_converter_refuses_muon_in_blocks(device: str, tmp_path: Path) -> None:
    model = torch.nn.Linear(8, 16, bias=False, device=device)
    blocks = {"blocks": [8, 8]}
    by_keyword = optim.Muon(model.parameters(), layout=blocks)
    by_group = optim.Muon([{"params": model.parameters(), "layout": blocks}])
    for optimizer in (by_keyword, by_group):
        with pytest.raises(ValueError, match="in blocks"):
            cubestep_torch.save(model, optimizer, tmp_path / "saved.safetensors")


def test_an_average_moves_before_the_first_gradient(device: str) -> None:
    late, early = (torch.nn.Parameter(torch.zeros(1, device=device)) for _ in range(2))
    optimizer = optim.SGD([late, early], lr=1, average=0.9)
    for step in range(4):
        early.grad = torch.ones_like(early)
        late.grad = torch.ones_like(late) if step == 3 else None
        optimizer.step()
    with optimizer.averaged_weights():
        assert late.item() == pytest.approx(-0.1, abs=1e-6)
        with pytest.raises(RuntimeError, match="hold their averages"):
            copy.deepcopy(optimizer)
