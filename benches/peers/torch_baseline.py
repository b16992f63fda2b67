"""Time PyTorch on the workloads of cubestep's benchmark, by the same method.

Each row has the workload and op of the cubestep row that it stands beside.
Every optimizer is fused.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

D = 768
BLOCK = [D, D, 3 * D * D, 3 * D, D * D, D, D, D, 4 * D * D, 4 * D, 4 * D * D, D]
MODELS = {
    "gpt2": [50257 * D, 1024 * D, *BLOCK * 12, D, D],
    "lora": [65536] * 448,
    "tiny": [1024] * 1000,
}

Step = Callable[[], object]
Case = tuple[str, Step, int]
"""An op, one step of it, and the bytes that the step must move."""


def micros(step: Step, gpu: bool) -> float:
    """Wall clock over back-to-back steps and one synchronisation: the median of five, once warm."""

    def sample(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        if gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps * 1e6

    sample(3)
    steps = 20 if sample(1) < 20_000 else 3
    return statistics.median(sample(steps) for _ in range(5))


def graphed(step: Step) -> Step:
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    # The graph uses the step's tensors, and does not keep them alive.
    def replay(_step: Step = step) -> None:
        graph.replay()

    return replay


def parameters(
    lengths: list[int], device: str, dtype: torch.dtype = torch.float32
) -> list[torch.Tensor]:
    made = [torch.randn(n, device=device, dtype=dtype, requires_grad=True) for n in lengths]
    for tensor in made:
        tensor.grad = torch.randn_like(tensor)
    return made


def flat(device: str) -> Iterator[Case]:
    n = 1 << (28 if device == "cuda" else 26)
    a, b, y = (torch.rand(n, device=device) + 1 for _ in range(3))
    yield "copy", lambda: y.copy_(a), 8 * n
    yield "sumsq", lambda: torch.linalg.vector_norm(a), 4 * n
    yield "divide", lambda: torch.div(a, b, out=y), 12 * n
    out = a.requires_grad_() / b.requires_grad_()
    yield "divide_backward", lambda: torch.autograd.grad(out, (a, b), y, retain_graph=True), 20 * n
    tensors = parameters([n], device)
    yield "adam", torch.optim.Adam(tensors, weight_decay=0.01, fused=True).step, 28 * n
    yield "adamw", torch.optim.AdamW(tensors, fused=True).step, 28 * n


def model(
    lengths: list[int], device: str, graph: bool, dtype: torch.dtype = torch.float32
) -> Iterator[Case]:
    tensors, n = parameters(lengths, device, dtype), sum(lengths) * dtype.itemsize
    optimizer = torch.optim.AdamW(tensors, fused=True, capturable=graph)

    def clip_step() -> None:
        torch.nn.utils.clip_grad_norm_(tensors, 1.0)
        optimizer.step()

    for op, step, size in (("step", optimizer.step, 7), ("clip_step", clip_step, 8)):
        yield (f"graph_{op}", graphed(step), size * n) if graph else (op, step, size * n)


def splat(device: str) -> Iterator[Case]:
    rows, widths = 3_000_000, (3, 3, 4, 1, 3, 45)
    tensors = parameters([rows * width for width in widths], device)
    groups = [{"params": [tensor]} for tensor in tensors]
    yield "step", torch.optim.Adam(groups, eps=1e-15, fused=True).step, 28 * rows * sum(widths)


def delta(device: str) -> Iterator[Case]:
    """The gated delta rule, as a loop over time."""
    batch, steps, key_heads, heads, dim = 4, 1024, 16, 32, 128
    q, k = torch.randn(2, batch, steps, key_heads, dim, device=device)
    k = torch.nn.functional.normalize(k, dim=-1)
    v = torch.randn(batch, steps, heads, dim, device=device)
    g, beta = torch.rand(2, batch, steps, heads, device=device)
    state, y = torch.zeros(batch, heads, dim, dim, device=device), torch.empty_like(v)

    def forward() -> None:
        queries, keys = (x.repeat_interleave(heads // key_heads, 2)[..., None] for x in (q, k))
        for t in range(steps):
            state.mul_(g[:, t, :, None, None])
            change = beta[:, t, :, None, None] * (v[:, t, ..., None] - state @ keys[:, t])
            state.addcmul_(change, keys[:, t].mT)
            y[:, t] = (state @ queries[:, t])[..., 0]

    yield "forward", forward, 4 * sum(x.numel() for x in (q, k, v, g, beta, y, state, state))


def rules(device: str) -> Iterator[Case]:
    tensors = parameters(MODELS["gpt2"], device)
    sgd = torch.optim.SGD(tensors, momentum=0.9, nesterov=True, weight_decay=1e-4, fused=True)
    yield "sgd_step", sgd.step, 20 * sum(MODELS["gpt2"])


def narrow(device: str) -> Iterator[Case]:
    """GPT-2 with all in bf16. PyTorch rounds to the nearest, so it loses small updates."""
    for op, step, size in model(MODELS["gpt2"], device, graph=False, dtype=torch.bfloat16):
        yield f"bf16_{op}", step, size


OTHERS = {"flat": flat, "splat": splat, "narrow": narrow, "rules": rules, "delta": delta}


def cases(workload: str, device: str) -> Iterator[Case]:
    if workload in OTHERS:
        yield from OTHERS[workload](device)
    else:
        yield from model(MODELS[workload], device, graph=False)
        if device == "cuda":
            yield from model(MODELS[workload], device, graph=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("--workload", action="append", choices=[*MODELS, *OTHERS])
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    args = parser.parse_args()

    gpu = args.device == "cuda"
    hardware = torch.cuda.get_device_name() if gpu else f"{torch.get_num_threads()} threads"
    print(f"PyTorch {torch.__version__}, {hardware}")
    rows = []
    for workload in args.workload or ["flat", *MODELS, "splat", "narrow"]:
        for op, step, size in cases(workload, args.device):
            time_taken = micros(step, gpu)
            print(
                f"{workload:10} {op:26} {time_taken:11.1f} µs {size / time_taken / 1e3:9.1f} GB/s"
            )
            rows.append({"workload": workload, "op": op, "micros": time_taken, "bytes": size})
    if args.json:
        args.json.write_text(json.dumps(rows, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
