"""Time Muon's fastest peers, on the matrices of cubestep's `--workload muon`.

dao      gram-newton-schulz 0.1.6, which needs that package and a Hopper card
cublas   The same iteration on batched cuBLAS in f16, in runs of 2 and 3 steps
triton   Runs of 2, 2 and 1 steps, with a Triton kernel for the symmetric products
torch    torch.optim.Muon
cpu      The usual five steps in f32, on the CPU

A step is the whole of Muon on f32 weights. Apart from `torch`, matrices of one shape are already
stacked. On a GPU the passes over the elements are compiled, and the step is replayed as a graph.
All of that favours the peers. The method is that of torch_baseline.py.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch_baseline import D, Step, graphed, micros

LLAMA = [(2048, 2048), (512, 2048), (8192, 2048)] * 2 + [(2048, 8192)]
MATRICES = {
    "gpt2_matrices": [(3 * D, D), (D, D), (4 * D, D), (D, 4 * D)] * 12,
    "lora_matrices": [(16, 4096), (4096, 16)] * 224,
    "llama1b_matrices": LLAMA * 16,
}
A, B, C = 3.4445, -4.775, 2.0315
LR, DECAY = 1e-3, 0.1

StackStep = Callable[[Tensor, Tensor, Tensor], None]
"""One step on stacks of weights, gradients and momentum."""


def nesterov(grads: Tensor, momentum: Tensor) -> Tensor:
    return grads.lerp(momentum.lerp_(grads, 0.05), 0.95)


def normalised(grads: Tensor, momentum: Tensor, dtype: torch.dtype) -> Tensor:
    update = nesterov(grads, momentum)
    return (update / update.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)


def descend(weights: Tensor, direction: Tensor) -> None:
    ratio = max(1, direction.size(1) / direction.size(2)) ** 0.5
    weights.mul_(1 - LR * DECAY).sub_(direction, alpha=LR * ratio)


def in_f32(weights: Tensor, grads: Tensor, momentum: Tensor) -> None:
    x = normalised(grads, momentum, torch.float32)
    is_tall = x.size(1) > x.size(2)
    x = x.mT if is_tall else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=B, alpha=C), x, beta=A)
    descend(weights, x.mT if is_tall else x)


def among_squares(
    runs: Sequence[int],
    symmetric: Callable[[Tensor, Tensor], Tensor],
    of_squares: Callable[[Tensor, Tensor], Tensor],
    polynomial: Callable[[Tensor], Tensor],
) -> StackStep:
    """The iteration of kernels/src/matrix/program.rs."""
    before = torch.compile(normalised, dynamic=False, fullgraph=True)
    after = torch.compile(descend, dynamic=False, fullgraph=True)

    def step(weights: Tensor, grads: Tensor, momentum: Tensor) -> None:
        x = before(grads, momentum, torch.float16)
        is_tall = x.size(1) > x.size(2)
        for run in runs if x.size(1) != x.size(2) else [1] * 5:
            r = symmetric(x.mT, x) if is_tall else symmetric(x, x.mT)
            q = z = polynomial(r)
            for _ in range(run - 1):
                r = of_squares(z, of_squares(r, z))
                z = polynomial(r)
                q = of_squares(q, z)
            x = x @ q if is_tall else q @ x
        after(weights, x)

    return step


def cublas() -> StackStep:
    def polynomial(r: Tensor) -> Tensor:
        z = torch.baddbmm(r, r, r, beta=B, alpha=C)
        z.diagonal(dim1=1, dim2=2).add_(A)
        return z

    return among_squares([2, 3], torch.bmm, torch.bmm, polynomial)


def triton() -> StackStep:
    from symmetric_triton import symmetric

    # A mirrored square equals its transpose, which is the faster operand.
    return among_squares(
        [2, 2, 1],
        symmetric,
        lambda left, right: symmetric(left, right.mT),
        lambda r: symmetric(r, r.mT, (A, B, C)),
    )


def dao() -> StackStep:
    from gram_newton_schulz import GramNewtonSchulz

    # By default it makes graphs of its own, which cannot lie within ours.
    iterate = GramNewtonSchulz(
        ns_use_kernels=True,
        ns_coefficients=[[A, B, C]] * 5,
        gram_newton_schulz_reset_iterations=[2],
        compile_kwargs=None,
    )

    def step(weights: Tensor, grads: Tensor, momentum: Tensor) -> None:
        descend(weights, iterate(nesterov(grads, momentum)))

    compiled: StackStep = torch.compile(step, dynamic=False, fullgraph=True)
    return compiled


def torch_muon(shapes: list[tuple[int, int]]) -> tuple[Step, float]:
    """The step, and how far its first is from the iteration in f32."""
    tensors = [torch.zeros(shape, device="cuda") for shape in shapes]
    for tensor in tensors:
        tensor.grad = torch.randn_like(tensor)
    optimizer = torch.optim.Muon(tensors, lr=LR, weight_decay=DECAY)
    optimizer.step()
    errors = []
    for tensor in {tensor.shape: tensor for tensor in tensors}.values():
        want = torch.zeros_like(tensor[None])
        in_f32(want, tensor.grad[None], torch.zeros_like(want))
        errors.append(float((tensor - want).norm() / want.norm()))
    return graphed(optimizer.step), max(errors)


def on_stacks(step: StackStep, shapes: list[tuple[int, int]], device: str) -> tuple[Step, float]:
    """The step on all `shapes`, and how far its first is from the iteration in f32."""
    stacks, errors = [], []
    for shape, count in Counter(shapes).items():
        grads = torch.randn(count, *shape, device=device)
        weights, momentum = torch.zeros_like(grads), torch.zeros_like(grads)
        want = torch.zeros_like(grads[:1])
        in_f32(want, grads[:1], torch.zeros_like(want))
        step(weights, grads, momentum)
        errors.append(float((weights[:1] - want).norm() / want.norm()))
        stacks.append((weights, grads, momentum))

    def whole() -> None:
        for stack in stacks:
            step(*stack)

    return graphed(whole) if device == "cuda" else whole, max(errors)


def prepared(peer: str, workload: str) -> tuple[Step, float]:
    shapes = MATRICES[workload]
    if peer == "torch":
        return torch_muon(shapes)
    if peer == "cpu":
        return on_stacks(in_f32, shapes, "cpu")
    return on_stacks({"dao": dao, "cublas": cublas, "triton": triton}[peer](), shapes, "cuda")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("peer", choices=["dao", "cublas", "triton", "torch", "cpu"])
    parser.add_argument("--workload", action="append", choices=MATRICES)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    # Each shape is compiled apart.
    torch._dynamo.config.recompile_limit = 256
    for workload in args.workload or MATRICES:
        # The Triton kernel takes only sides that are multiples of 128.
        if (args.peer, workload) != ("triton", "lora_matrices"):
            step, error = prepared(args.peer, workload)
            time = micros(step, gpu=args.peer != "cpu")
            print(f"{workload:17} {time:11.1f} µs, {error:.4f} from the iteration in f32")


if __name__ == "__main__":
    main()
