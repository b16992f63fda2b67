"""What cubestep adds: precision, the average, recipes, and the step within the backward pass."""

import io
from typing import Any

import pytest
import torch
from runs import close, copies, parameters, random, same_bits, tensors_of, train

from cubestep_torch import optim
from cubestep_torch.optim import backward

NARROW: list[dict[str, Any]] = [
    {},
    {"rounding": "master_weights", "moments": "f32"},
    {"rounding": "split8", "moments": "block8", "average": {"decay": 0.9, "warm_up": True}},
    {"rounding": "split", "state_on_host": True},
]


def through_a_file(state_dict: dict[str, Any]) -> Any:
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


@pytest.mark.parametrize("options", NARROW, ids=str)
def test_a_narrow_run_resumes_with_the_same_bits(options: dict[str, Any], device: str) -> None:
    first = optim.AdamW(parameters(device, torch.bfloat16), **options)
    train(first, range(3))
    second = optim.AdamW(copies(tensors_of(first)), **options)
    second.load_state_dict(through_a_file(first.state_dict()))
    first.load_state_dict(first.state_dict())
    for optimizer in (first, second):
        train(optimizer, range(3, 6))
    same_bits(tensors_of(second), tensors_of(first))
    same_bits(second.state_dict()["state"], first.state_dict()["state"])


def test_bf16_keeps_small_updates_in_no_more_memory(device: str) -> None:
    weights = torch.nn.Parameter(torch.ones(50_000, device=device, dtype=torch.bfloat16))
    weights.grad = torch.ones_like(weights)
    optimizer = optim.AdamW([weights], lr=1e-4, weight_decay=0)
    for _ in range(100):
        optimizer.step()
    assert weights.float().mean().item() == pytest.approx(0.99, abs=2e-4)
    state = optimizer.state_dict()["state"][0]
    assert {key: own.dtype for key, own in state.items() if key != "step"} == {
        "exp_avg": torch.bfloat16,
        "exp_avg_sq": torch.bfloat16,
    }


def test_a_load_rounds_f32_state_only_if_asked(device: str) -> None:
    wide = optim.AdamW(parameters(device, torch.bfloat16), **NARROW[1])
    train(wide, range(2))
    unasked = optim.AdamW(copies(tensors_of(wide)))
    train(unasked, [0])
    unasked.load_state_dict(wide.state_dict())
    for own, want in zip(tensors_of(unasked), tensors_of(wide), strict=True):
        own.data.copy_(want)
    same_bits(unasked.state_dict()["state"], wide.state_dict()["state"])
    asked = optim.AdamW(copies(tensors_of(wide)), moments="bf16", rounding="split")
    asked.load_state_dict(wide.state_dict())
    assert asked.state_dict()["state"][1]["exp_avg"].dtype == torch.bfloat16


def test_a_state_that_does_not_fit_changes_nothing(device: str) -> None:
    optimizer, unbroken = (optim.AdamW(parameters(device)) for _ in range(2))
    other = torch.optim.AdamW(parameters(device)[::-1], lr=9.0)
    for own in (optimizer, unbroken, other):
        train(own, range(2))
    with pytest.raises(ValueError, match="exp_avg of parameter 0 of group 0 has the shape"):
        optimizer.load_state_dict(other.state_dict())
    train(optimizer, [2])
    train(unbroken, [2])
    same_bits(tensors_of(optimizer), tensors_of(unbroken))


def test_the_average_stands_in_for_the_weights(device: str) -> None:
    tensors = parameters(device)
    optimizer = optim.Lion(tensors, lr=0.1, average=0.75)
    train(optimizer, [0])
    want = copies(tensors)
    for step in range(1, 4):
        for index, own in enumerate(tensors):
            own.grad = None if index == step - 1 else random(step, own.shape, own)
        optimizer.step()
        want = [0.75 * old + 0.25 * new for old, new in zip(want, tensors, strict=True)]
    trained = copies(tensors)
    with optimizer.averaged_weights():
        close(tensors, want)
        with pytest.raises(RuntimeError, match="averages"):
            optimizer.step()
    same_bits(tensors, trained)


def network(device: str) -> torch.nn.Sequential:
    torch.manual_seed(0)
    layers = {
        "table": torch.nn.Embedding(10, 8),
        "hidden": torch.nn.Linear(8, 16),
        "norm": torch.nn.LayerNorm(16),
        "head": torch.nn.Linear(16, 10),
    }
    model = torch.nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model.to(device)


def backward_pass(model: torch.nn.Module, step: int, device: str) -> None:
    words = torch.randint(10, (2, 12), generator=torch.Generator().manual_seed(step)).to(device)
    torch.nn.functional.cross_entropy(model(words[0]), words[1]).backward()


#: In f16, the iteration would magnify the last bit in which the two ways to clip differ.
MUON_IN_F32 = {"lr": 0.02, "matrix_instructions": False}


def test_muon_leaves_transposed_convolutions_to_the_default_rule(device: str) -> None:
    model = torch.nn.Sequential(
        torch.nn.Conv2d(4, 8, 3, bias=False),
        torch.nn.ConvTranspose2d(8, 4, 3, bias=False),
        torch.nn.ConvTranspose1d(8, 4, 3, bias=False),
    ).to(device)
    recipe = {"rule": {"adamw": {}}, "muon": {"rule": {}, "output_layer": {"any": []}}}
    groups = optim.from_recipe(model, recipe).param_groups
    rules = {name: group["rule"] for group in groups for name in group["param_names"]}
    assert rules == {"0.weight": "muon", "1.weight": "adamw", "2.weight": "adamw"}


def test_a_recipe_puts_muon_beside_adamw(device: str) -> None:
    recipe = {
        "rule": {"adamw": {"lr": 0.01}},
        "options": {"max_grad_norm": 0.1},
        "muon": {"rule": MUON_IN_F32, "output_layer": {"path": "head.*"}},
        "choices": [{"takes": {"rank_below": 2}, "sets": {"weight_decay": 0.0}}],
    }
    ours, theirs = network(device), network(device)
    optimizer = optim.from_recipe(ours, recipe)
    vectors = [own for own in theirs.parameters() if own.ndim < 2]
    groups = [
        {"params": vectors, "weight_decay": 0},
        {"params": [theirs[0].weight, theirs[3].weight]},
    ]
    muon = optim.from_recipe(
        torch.nn.ParameterList([theirs[1].weight]), {"rule": {"muon": MUON_IN_F32}}
    )
    peers = [torch.optim.AdamW(groups, lr=0.01), muon]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(own, 0.5) for own in (optimizer, *peers)]
    for step in range(3):
        for model in (ours, theirs):
            model.zero_grad()
            backward_pass(model, step, device)
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
        for own in (optimizer, *peers, *schedulers):
            own.step()
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-4)


@pytest.fixture
def small_pieces(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(backward, "_PIECE_BYTES", 1)


@pytest.mark.usefixtures("small_pieces")
def test_a_step_within_the_backward_pass_gives_the_same_bits(device: str) -> None:
    early, late = network(device), network(device)
    average = {"decay": 0.9, "warm_up": True}
    within = optim.AdamW(early.parameters(), average=average, step_in_backward=True)
    after = optim.AdamW(late.parameters(), average=average)
    for step in range(3):
        backward_pass(early, step, device)
        assert sum(own.grad is not None for own in early.parameters()) == 1
        within.step()
        late.zero_grad()
        backward_pass(late, step, device)
        after.step()
    same_bits(early.state_dict(), late.state_dict())
    same_bits(within.state_dict()["state"], after.state_dict()["state"])


@pytest.mark.usefixtures("small_pieces")
def test_what_needs_all_gradients_is_refused_within_the_backward_pass(device: str) -> None:
    model = network(device)
    with pytest.raises(RuntimeError, match="max_grad_norm"):
        optim.SGD(model.parameters(), step_in_backward=True, max_grad_norm=1.0)
    optimizer = optim.SGD(model.parameters(), step_in_backward=True)
    backward_pass(model, 0, device)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9)
    with pytest.raises(RuntimeError, match="clipping"):
        optimizer.step()
    backward_pass(model, 1, device)
    with pytest.raises(RuntimeError, match="accumulation"):
        backward_pass(model, 2, device)


@pytest.mark.usefixtures("small_pieces")
def test_a_rate_that_changes_after_the_backward_pass_is_refused(device: str) -> None:
    model = network(device)
    optimizer = optim.SGD(model.parameters(), step_in_backward=True)
    backward_pass(model, 0, device)
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(RuntimeError, match="change it before the backward pass"):
        optimizer.step()


@pytest.mark.usefixtures("small_pieces")
def test_a_new_optimizer_stops_an_old_one_from_stepping(device: str) -> None:
    model = network(device)
    start = copies(model.parameters())
    old = optim.SGD(model.parameters(), step_in_backward=True)
    optim.SGD(model.parameters())
    backward_pass(model, 0, device)
    same_bits(tensors_of(old), start)


def test_a_setting_that_would_be_ignored_is_refused() -> None:
    matrices = parameters("cpu", shapes=[(8, 8)])
    with pytest.raises(ValueError, match="no normuon"):
        optim.Muon([{"params": matrices, "normuon": True}])
    with pytest.raises(ValueError, match="unknown field `block`"):
        optim.Muon(matrices, layout={"block": [4, 4]})


def test_a_split_master_resumes_as_a_copy(device: str) -> None:
    split = optim.SGD(parameters(device, torch.bfloat16), lr=1e-3, rounding="split")
    train(split, range(3))
    resumed = optim.SGD(copies(tensors_of(split)))
    resumed.load_state_dict(split.state_dict())
    unbroken = optim.SGD(parameters(device, torch.bfloat16), lr=1e-3, rounding="master_weights")
    train(unbroken, range(6))
    train(resumed, range(3, 6))
    same_bits(resumed.state_dict()["state"], unbroken.state_dict()["state"])


@pytest.mark.usefixtures("small_pieces")
def test_a_change_through_the_data_of_a_gradient_is_refused(device: str) -> None:
    model = network(device)
    optimizer = optim.SGD(model.parameters(), step_in_backward=True)
    changes: list[Any] = [
        lambda grad: grad.data.clamp_(-1, 1),
        lambda grad: setattr(grad, "data", grad / 2),
    ]
    for step, change in enumerate(changes):
        backward_pass(model, step, device)
        for own in model.parameters():
            if own.grad is not None:
                change(own.grad)
        with pytest.raises(RuntimeError, match="any other change to the gradients"):
            optimizer.step()
        model.zero_grad()

    # Reading is no change.
    backward_pass(model, 2, device)
    assert sum(own.grad.data.norm() for own in model.parameters() if own.grad is not None) > 0
    optimizer.step()


@pytest.mark.usefixtures("small_pieces")
def test_a_gradient_that_is_replaced_after_the_backward_pass_is_refused(device: str) -> None:
    model = network(device)
    optimizer = optim.SGD(model.parameters(), step_in_backward=True)
    backward_pass(model, 0, device)
    for own in model.parameters():
        own.grad = None if own.grad is None else own.grad * 0.5
    with pytest.raises(RuntimeError, match="any other change to the gradients"):
        optimizer.step()
