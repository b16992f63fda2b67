"""Write the `rule` vectors described in vectors/README.md.

Usage: python3 make_rule_vectors.py OUT_DIR    (needs torch 2.9 or later, and numpy)

Expected values come from torch.optim in f64. PyTorch's Muon iterates in bf16 whatever it is given,
so Muon's come from its formula. PyTorch in f32 must pass each case before the case is written.
"""

import math
import sys

import numpy as np
import torch
from make_vectors import f32, write

CLASSES = {name.lower(): getattr(torch.optim, name) for name in torch.optim.__all__}


def trained(rule, settings, starts, steps, dtype):
    tensors = [torch.tensor(start, dtype=dtype) for start in starts]
    optimizer = CLASSES[rule](tensors, **settings)
    for grads in steps:
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = None if grad is None else torch.tensor(grad, dtype=dtype)
        optimizer.step()
    return [tensor.double().numpy() for tensor in tensors]


def muon_in_f64(settings, weights, grads):
    s = torch.optim.Muon([torch.zeros(1, 1)], **settings).defaults
    (rows, columns), (a, b, c) = weights.shape, s["ns_coefficients"]
    ratio = math.sqrt(max(1, rows / columns))
    if s["adjust_lr_fn"] == "match_rms_adamw":
        ratio = 0.2 * math.sqrt(max(rows, columns))
    buffer = np.zeros_like(weights)
    for grad in (grad for grad in grads if grad is not None):
        buffer += (1 - s["momentum"]) * (grad - buffer)
        x = grad + s["momentum"] * (buffer - grad) if s["nesterov"] else buffer
        x = x / max(np.linalg.norm(x), s["eps"])
        for _ in range(s["ns_steps"]):
            gram = x @ x.T
            x = a * x + (b * gram + c * gram @ gram) @ x
        weights = weights * (1 - s["lr"] * s["weight_decay"]) - s["lr"] * ratio * x
    return weights


def case(rng, rule, shapes=((5, 7), (9,)), count=8, absent=(), zero=(), **settings):
    """`absent` has each (step, tensor) with no gradient, and `zero` the tensors with zeros."""
    starts = [f32(rng.standard_normal(shape) * 0.1) for shape in shapes]
    steps = [
        [
            None if (step, i) in absent else f32(rng.standard_normal(shape) * (i not in zero))
            for i, shape in enumerate(shapes)
        ]
        for step in range(count)
    ]
    if rule == "muon":
        each = zip(starts, zip(*steps, strict=True), strict=True)
        ends, tolerance = [muon_in_f64(settings, *tensor) for tensor in each], 0.1
    else:
        ends, tolerance = trained(rule, settings, starts, steps, torch.float64), 1e-4
    changes = [end - start for start, end in zip(starts, ends, strict=True)]
    in_f32 = trained(rule, settings, starts, steps, torch.float32)
    for got, end, change in zip(in_f32, ends, changes, strict=True):
        assert np.abs(got - end).max() <= 0.7 * tolerance * np.abs(change).max(), (rule, settings)
    return {
        "op": "rule",
        "tolerance": tolerance,
        "rule": rule,
        "settings": settings,
        "tensors": [{"shape": list(start.shape), "values": start.ravel()} for start in starts],
        "steps": [{"grads": [g if g is None else g.ravel() for g in grads]} for grads in steps],
        "expect": {"tensors": [{"change": change.ravel()} for change in changes]},
    }


def cases():
    rng = np.random.default_rng(15)
    climbing = {"lr": 0.05, "weight_decay": 0.3, "maximize": True}
    decoupled = climbing | {"decoupled_weight_decay": True, "betas": (0.7, 0.9)}
    return {
        "rmsprop_centered_with_momentum": case(
            rng, "rmsprop", lr=0.01, momentum=0.9, centered=True, weight_decay=0.1
        ),
        "adagrad_decaying_rate": case(
            rng, "adagrad", lr=0.1, lr_decay=0.2, initial_accumulator_value=0.5
        ),
        "adadelta": case(rng, "adadelta", lr=10.0, rho=0.8),
        "adamax": case(rng, "adamax", lr=0.02, weight_decay=0.1),
        "nadam": case(rng, "nadam", lr=0.02, absent=[(2, 1)]),
        "radam_crosses_its_threshold": case(rng, "radam", count=12, lr=0.05),
        "adafactor_matrix_and_vector": case(rng, "adafactor", lr=0.1, weight_decay=0.1),
        "muon_wide_and_tall": case(rng, "muon", [(12, 40), (35, 9)], count=3, lr=0.02),
        "muon_zero_gradient_only_decays": case(
            rng, "muon", [(8, 24), (8, 24)], count=2, zero=[1], lr=0.1
        ),
        "rmsprop_climbing": case(rng, "rmsprop", alpha=0.9, eps=0.1, **climbing),
        "rmsprop_centered": case(rng, "rmsprop", alpha=0.9, centered=True),
        "rmsprop_with_momentum": case(rng, "rmsprop", momentum=0.5),
        "adagrad_climbing": case(rng, "adagrad", eps=0.1, **climbing),
        "adadelta_climbing": case(rng, "adadelta", eps=0.01, **climbing),
        "adamax_climbing": case(rng, "adamax", eps=0.1, betas=(0.7, 0.8), **climbing),
        "nadam_climbing": case(rng, "nadam", eps=0.1, momentum_decay=2.0, **climbing),
        "nadam_decoupled": case(rng, "nadam", **decoupled),
        "radam_climbing": case(rng, "radam", count=12, eps=0.1, **climbing),
        "radam_decoupled": case(rng, "radam", count=12, **decoupled),
        "adafactor_stack_and_scalar": case(
            rng, "adafactor", [(2, 3, 4), ()], beta2_decay=-1.3, d=1.1, **climbing
        ),
        "adafactor_at_its_limits": case(rng, "adafactor", lr=0.5, eps=(0.9, 0.7), absent=[(1, 0)]),
        "muon_with_adamws_size": case(
            rng, "muon", [(16, 8)], count=3, lr=0.02, adjust_lr_fn="match_rms_adamw", nesterov=False
        ),
    }


if __name__ == "__main__":
    write(cases(), sys.argv[1])
