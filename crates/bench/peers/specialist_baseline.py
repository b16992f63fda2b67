"""Time the specialists: low-bit AdamW on GPT-2, gsplat's Adam for visible splats, and Muon.

It needs a GPU and the named package. The method is that of torch_baseline.py.
"""

import argparse
import importlib.util
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch_baseline import MODELS, D, Step, graphed, micros, parameters

Case = tuple[str, Step]


def low_bit(make: Callable[[list[torch.Tensor]], torch.optim.Optimizer]) -> Iterator[Case]:
    tensors = parameters(MODELS["gpt2"], "cuda", torch.bfloat16)
    optimizer = make(tensors)

    def clip_step() -> None:
        torch.nn.utils.clip_grad_norm_(tensors, 1.0)
        optimizer.step()

    yield "narrow step", optimizer.step
    yield "narrow clip_step", clip_step
    # As many elements in one tensor, where the peer's host code does not count.
    whole = parameters([sum(MODELS["gpt2"])], "cuda", torch.bfloat16)
    yield "narrow one_tensor_step", make(whole).step


def flashoptim() -> Iterator[Case]:
    from flashoptim import FlashAdamW

    return low_bit(lambda tensors: FlashAdamW(tensors, master_weight_bits=None))


def bitsandbytes() -> Iterator[Case]:
    from bitsandbytes.optim import AdamW8bit

    return low_bit(AdamW8bit)


def torchao() -> Iterator[Case]:
    from torchao.optim import AdamW8bit

    return low_bit(lambda tensors: AdamW8bit(tensors, bf16_stochastic_round=True))


def gsplat() -> Iterator[Case]:
    """CuPy compiles the package's one kernel, since its whole extension takes minutes."""
    import cupy

    package = importlib.util.find_spec("gsplat")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("gsplat")
    text = (Path(package.origin).parent / "cuda/csrc/AdamCUDA.cu").read_text(encoding="utf-8")
    code = (
        "#include <cooperative_groups.h>\n"
        "namespace cg = cooperative_groups;\n"
        "typedef unsigned uint32_t;\n"
        + text[text.index("template <typename scalar_t>") : text.index("void launch_adam_kernel")]
    )
    name, rows = "adam_kernel<float>", 3_000_000
    module = cupy.RawModule(code=code, options=("--use_fast_math",), name_expressions=[name])
    kernel = module.get_function(name)
    attributes = [
        (width, [cupy.random.rand(rows * width, dtype="f4") for _ in range(4)])
        for width in (3, 3, 4, 1, 3, 45)
    ]
    settings = [cupy.float32(value) for value in (1e-3, 0.9, 0.999, 1e-15)]

    def on(mask: object) -> Step:
        def step() -> None:
            for width, arrays in attributes:
                arguments = (cupy.uint32(rows), cupy.uint32(width), *arrays, mask, *settings)
                kernel((-(-rows * width // 256),), (256,), arguments)

        return step

    yield "splat separate_step", on(cupy.ones(rows, bool))
    yield "splat separate_tenth_in_runs", on(cupy.arange(rows) // 1024 % 10 == 0)
    yield "splat separate_tenth_at_random", on(cupy.random.rand(rows) < 0.1)


LLAMA = [(2048, 2048), (512, 2048), (8192, 2048)] * 2 + [(2048, 8192)]
MATRICES = {
    "gpt2_matrices": [(3 * D, D), (D, D), (4 * D, D), (D, 4 * D)] * 12,
    "lora_matrices": [(16, 4096), (4096, 16)] * 224,
    "llama1b_matrices": LLAMA * 16,
}


def stacked_muon(weights: torch.Tensor, grads: torch.Tensor, momentum: torch.Tensor) -> None:
    """Muon in bf16 on a stack of matrices of one shape."""
    momentum.lerp_(grads, 0.05)
    x = grads.lerp(momentum, 0.95).bfloat16()
    is_tall = x.size(1) > x.size(2)
    x = x.mT if is_tall else x
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        terms = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, terms, x, beta=3.4445)
    weights.mul_(1 - 1e-4).sub_(x.mT if is_tall else x, alpha=1e-3)


def muon_on(shapes: list[tuple[int, int]]) -> Iterator[Case]:
    tensors = [torch.randn(shape, device="cuda", requires_grad=True) for shape in shapes]
    for tensor in tensors:
        tensor.grad = torch.randn_like(tensor)
    optimizer = torch.optim.Muon(tensors)
    yield "muon_step", optimizer.step
    yield "muon_graph_step", graphed(optimizer.step)
    compiled = torch.compile(stacked_muon, dynamic=False)
    stacks = [
        [torch.randn(count, *shape, device="cuda") for _ in range(3)]
        for shape, count in Counter(shapes).items()
    ]
    yield "stacked_compiled_graph_step", graphed(lambda: [compiled(*stack) for stack in stacks])


def muon() -> Iterator[Case]:
    # Each shape is compiled apart.
    torch._dynamo.config.recompile_limit = 64
    for workload, shapes in MATRICES.items():
        for op, step in muon_on(shapes):
            yield f"{workload} {op}", step


PEERS = {peer.__name__: peer for peer in (flashoptim, bitsandbytes, torchao, gsplat, muon)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    peer = parser.parse_args().peer
    print(f"{peer}, {torch.cuda.get_device_name()}")
    for op, step in PEERS[peer]():
        print(f"{op:45} {micros(step, gpu=True):11.1f} µs", flush=True)


if __name__ == "__main__":
    main()
