"""Time the bus in both directions at once, and torchao's offload on Llama 1B in bf16.

torchao keeps a copy of the weights, the gradients and AdamW's moments on the host, all in
bf16, and steps them there. Its time includes sending the gradients, which it would otherwise
do within the backward pass, so the time without that is printed too. It does not clip.
"""

import statistics
import time
from collections.abc import Callable

import torch
from torchao.optim import CPUOffloadOptimizer

WIDTH = 2048
LAYER = [WIDTH * WIDTH] * 2 + [512 * WIDTH] * 2 + [8192 * WIDTH] * 3 + [WIDTH] * 2
LLAMA_1B = [128256 * WIDTH, *LAYER * 16, WIDTH]


def seconds(work: Callable[[], object], before: Callable[[], object] = lambda: None) -> float:
    """The median of three runs, after one more."""
    samples = []
    for _ in range(4):
        before()
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples[1:])


def bus() -> None:
    size = 1 << 30
    on_host = [torch.zeros(size, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
    on_device = [torch.zeros(size, dtype=torch.uint8, device="cuda") for _ in range(2)]
    up, down = torch.cuda.Stream(), torch.cuda.Stream()

    def both_ways() -> None:
        for _ in range(4):
            with torch.cuda.stream(up):
                on_device[0].copy_(on_host[0], non_blocking=True)
            with torch.cuda.stream(down):
                on_host[1].copy_(on_device[1], non_blocking=True)

    print(f"the bus, both ways at once: {8 * size / seconds(both_ways) / 1e9:.1f} GB/s in all")


def offload() -> None:
    tensors = [
        torch.randn(length, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for length in LLAMA_1B
    ]
    optimizer = CPUOffloadOptimizer(tensors, torch.optim.AdamW, fused=True)
    grads = [torch.randn_like(tensor) for tensor in tensors]

    def backward() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(tensors, grads)

    def both() -> None:
        backward()
        optimizer.step()

    print(f"torchao, with sending the gradients: {1e3 * seconds(both):.0f} ms")
    print(f"torchao, its step alone: {1e3 * seconds(optimizer.step, backward):.0f} ms")


if __name__ == "__main__":
    print(f"PyTorch {torch.__version__}, {torch.cuda.get_device_name()}")
    bus()
    offload()
