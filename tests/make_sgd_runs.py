"""Print sgd_runs.json: short runs of torch.optim.SGD in f64, on inputs that f32 holds exactly."""

import json

import torch

DEFAULTS = dict(
    lr=0.1, momentum=0.0, dampening=0.0, weight_decay=0.0, nesterov=False, maximize=False
)
CHANGES = [
    {},
    dict(dampening=0.5, weight_decay=0.1),
    dict(momentum=0.9),
    dict(momentum=0.8, dampening=0.3, weight_decay=0.05, maximize=True),
    dict(momentum=0.9, nesterov=True, weight_decay=0.01),
]


def run(settings):
    start, *grads = torch.randint(-256, 256, (6, 9)).double() / 128
    weights = start.clone()
    sgd = torch.optim.SGD([weights], **settings)
    for grad in grads:
        weights.grad = grad.clone()
        sgd.step()
    buffer = sgd.state[weights].get("momentum_buffer")
    return dict(
        settings=settings,
        start=start.tolist(),
        grads=[grad.tolist() for grad in grads],
        weights=weights.tolist(),
        momentum_buffer=None if buffer is None else buffer.tolist(),
    )


torch.manual_seed(0)
print("[\n" + ",\n".join(json.dumps(run(DEFAULTS | changes)) for changes in CHANGES) + "\n]")
