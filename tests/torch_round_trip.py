"""Show that a run can move between PyTorch and cubestep halfway, in either direction.

A small GPT-2, with tied embeddings and a frozen layer, takes 10 steps under each, and must match 20
under PyTorch. PyTorch computes every gradient. It needs torch, transformers and safetensors.

Usage: python torch_round_trip.py BACKEND COMMAND...    as in: cpu cargo xtask
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import GPT2Config, GPT2LMHeadModel

HERE = Path(__file__).resolve().parent
# The converter lies beside this file in the bundle, and in the crate in a checkout.
sys.path += [str(HERE), str(HERE.parent / "crates/cubestep/python")]
import cubestep_torch  # noqa: E402

FROZEN = "transformer.h.0.mlp.c_fc.weight"
TOLERANCE = 1e-5


def build():
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=256, n_positions=32, n_embd=64, n_layer=2, n_head=4)
    model = GPT2LMHeadModel(config).eval()
    assert model.lm_head.weight is model.transformer.wte.weight
    model.get_parameter(FROZEN).requires_grad_(False)
    named = list(model.named_parameters())
    groups = [
        {"params": [pair for pair in named if pair[1].ndim > 1], "weight_decay": 0.1},
        {"params": [pair for pair in named if pair[1].ndim == 1], "weight_decay": 0.0},
    ]
    groups[1]["name"] = "no_decay"
    # The keys' bias has no true gradient. A smaller eps would amplify its rounding noise.
    return model, torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95), eps=1e-5)


def backward(model, step):
    text = torch.tensor(list(Path(tempfile.__file__).read_bytes()[:3000]))
    tokens = text[128 * step : 128 * (step + 1)].reshape(4, 32)
    model.zero_grad()
    model(tokens, labels=tokens).loss.backward()


def in_torch(model, optimizer, steps):
    for step in steps:
        backward(model, step)
        optimizer.step()


def convert(*args):
    subprocess.run([sys.executable, *cubestep_torch.__path__, *args], check=True)


def in_cubestep(model, optimizer, steps, folder):
    """Goes there and back through the script, and returns a new model and optimizer."""
    backend, *command = sys.argv[1:]
    before, checkpoint, grads, after = (folder / name for name in ("a.pt", "c", "g", "b.pt"))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, before)
    convert("from-torch", before, checkpoint)
    for step in steps:
        backward(model, step)
        save_file({n: p.grad for n, p in model.named_parameters() if p.requires_grad}, grads)
        example = ["example", "continue_torch", checkpoint, grads, "--backend", backend]
        subprocess.run([*command, *example], check=True)
        cubestep_torch.load(model, optimizer, checkpoint)

    convert("to-torch", before, checkpoint, "--out", after)
    saved, (model, optimizer) = torch.load(after), build()
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return model, optimizer


def largest_error(got, want):
    """Over all weights and moments, as a share of the largest magnitude in each."""
    errors = []
    for ours, theirs in zip(got[0].parameters(), want[0].parameters(), strict=True):
        state, expected = got[1].state[ours], want[1].state[theirs]
        assert state.keys() == expected.keys()
        assert state.get("step") == expected.get("step")
        pairs = [(ours, theirs), *((state[key], expected[key]) for key in expected)]
        errors += [(a - b).abs().max() / b.abs().max() for a, b in pairs]
    return torch.stack(errors).max().item()


def main():
    want = build()
    in_torch(*want, range(20))
    with tempfile.TemporaryDirectory() as folder:
        torch_first = build()
        in_torch(*torch_first, range(10))
        torch_first = in_cubestep(*torch_first, range(10, 20), Path(folder))
        cubestep_first = in_cubestep(*build(), range(10), Path(folder))
        in_torch(*cubestep_first, range(10, 20))

    errors = [largest_error(run, want) for run in (torch_first, cubestep_first)]
    print(f"PyTorch, then cubestep: {errors[0]:.1e}\ncubestep, then PyTorch: {errors[1]:.1e}")
    assert all(error <= TOLERANCE for error in errors)


if __name__ == "__main__":
    main()
