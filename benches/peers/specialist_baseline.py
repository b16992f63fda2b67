"""Time the specialists: low-bit AdamW on GPT-2, and gsplat's Adam for visible splats.

It needs a GPU and the named package. The method is that of torch_baseline.py.
"""

import argparse
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch_baseline import MODELS, Step, micros, parameters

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


PEERS = {peer.__name__: peer for peer in (flashoptim, bitsandbytes, torchao, gsplat)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    peer = parser.parse_args().peer
    print(f"{peer}, {torch.cuda.get_device_name()}")
    for op, step in PEERS[peer]():
        print(f"{op:45} {micros(step, gpu=True):11.1f} µs", flush=True)


if __name__ == "__main__":
    main()
