"""Time `cubestep_torch.optim` beside `torch.optim`, alone and within a whole training step.

The models are Hugging Face's, from random weights, on 2,048 random tokens a step.
"""

import argparse
import gc
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers
from torch_baseline import MODELS, micros, parameters

from cubestep_torch import optim

Step = Callable[[], object]
ADAMW = {"lr": 3e-4}
MUON = {"lr": 3e-4, "adjust_lr_fn": "match_rms_adamw"}
LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_1B = LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA_8B = LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
RUNS = {
    "gpt2": ["torch", "cubestep"],
    "llama1b": ["torch", "cubestep", "torch_muon", "cubestep_muon"],
    "llama1b_lora": ["torch", "cubestep"],
    "llama8b": ["cubestep_least"],
}


def clipped(tensors: list[torch.Tensor], *optimizers: torch.optim.Optimizer) -> Step:
    def step() -> None:
        torch.nn.utils.clip_grad_norm_(tensors, 1.0)
        for optimizer in optimizers:
            optimizer.step()

    return step


def alone(workload: str) -> None:
    """A clipped step of AdamW on the tensors of one of the benchmark's workloads."""
    tensors = parameters(MODELS[workload], "cuda")
    theirs = micros(clipped(tensors, torch.optim.AdamW(tensors, fused=True)), gpu=True)
    ours = micros(optim.AdamW(tensors, max_grad_norm=1.0).step, gpu=True)
    print(f"{workload:13} torch {theirs:.0f} µs, cubestep {ours:.0f} µs: {theirs / ours:.2f} times")


def model_of(name: str) -> Any:
    torch.manual_seed(0)
    build = transformers.AutoModelForCausalLM.from_config
    with torch.device("cuda"):
        if name == "gpt2":
            return build(transformers.GPT2Config())
        sizes = LLAMA_8B if name == "llama8b" else LLAMA_1B
        config = transformers.LlamaConfig(**sizes, tie_word_embeddings=name != "llama8b")
        model = build(config, dtype=torch.bfloat16)
    if name == "llama1b_lora":
        return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    if name == "llama8b":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def step_of(choice: str, model: torch.nn.Module) -> Step:
    named = {name: own for name, own in model.named_parameters() if own.requires_grad}
    tensors = list(named.values())
    if choice == "torch":
        return clipped(tensors, torch.optim.AdamW(tensors, fused=True, **ADAMW))
    if choice == "torch_muon":
        is_hidden = {name: ".layers." in name and own.ndim == 2 for name, own in named.items()}
        hidden = [own for name, own in named.items() if is_hidden[name]]
        rest = [own for name, own in named.items() if not is_hidden[name]]
        adamw = torch.optim.AdamW(rest, fused=True, **ADAMW)
        return clipped(tensors, torch.optim.Muon(hidden, **MUON), adamw)
    if choice == "cubestep_muon":
        split = {"rule": MUON, "output_layer": {"path": "lm_head.*"}}
        recipe = {"rule": {"adamw": ADAMW}, "muon": split}
        narrow = {"moments": "bf16", "rounding": "stochastic"}
        optimizer = optim.from_recipe(model, recipe, max_grad_norm=1.0, **narrow)
    elif choice == "cubestep_least":
        optimizer = optim.AdamW(tensors, **ADAMW, state_on_host=True, step_in_backward=True)
    else:
        optimizer = optim.AdamW(tensors, **ADAMW, max_grad_norm=1.0)
    return lambda: optimizer.step()


def within_training(name: str, choice: str) -> None:
    model = model_of(name).train()
    step = step_of(choice, model)
    tokens = torch.randint(50_000, (4, 512), device="cuda")
    steps = []

    def whole() -> None:
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        steps.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        steps[-1][0].record()
        step()
        steps[-1][1].record()

    torch.cuda.reset_peak_memory_stats()
    total = micros(whole, gpu=True) / 1e3
    own = sorted(start.elapsed_time(end) for start, end in steps)[len(steps) // 2]
    peak, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    print(
        f"{name:13} {choice:15} whole step {total:7.1f} ms, optimizer {own:6.2f} ms, "
        f"peak {peak / 2**30:5.2f} GiB, reserved {reserved / 2**30:5.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=RUNS)
    args = parser.parse_args()
    print(f"PyTorch {torch.__version__}, {torch.cuda.get_device_name()}")
    for workload in ("gpt2", "lora"):
        alone(workload)
    for name in args.model or RUNS:
        for choice in RUNS[name]:
            gc.collect()
            torch.cuda.empty_cache()
            within_training(name, choice)


if __name__ == "__main__":
    main()
