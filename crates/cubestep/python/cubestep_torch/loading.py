"""Reads the files of `torch.save` and of safetensors."""

import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch.torch_version import TorchVersion

#: Before this version, a crafted file can run code despite `weights_only` (CVE-2026-24747).
SAFE_TORCH = "2.10"


def unpickle(path: Path, *, trust: bool) -> Any:
    """`torch.load`, which builds only tensors and plain containers unless the user allows more."""
    if not trust and TorchVersion(torch.__version__) < SAFE_TORCH:
        raise ValueError(
            f"torch {torch.__version__} lets a crafted file run code as it loads: install torch "
            f"{SAFE_TORCH} or later, or pass --trust-pickle if you trust {path}"
        )
    try:
        return torch.load(path, map_location="cpu", weights_only=not trust)
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise ValueError(
                f"{path} holds Python objects, and loading them can run any code: "
                "pass --trust-pickle if you trust the file"
            ) from error
        reason = f"{type(error).__name__}: {error}".splitlines()[0].split(". ")[0]
        advice = ": if it is from before PyTorch 1.6 and you trust it, pass --trust-pickle"
        raise ValueError(
            f"{path} cannot be read as a file of torch.save ({reason}){'' if trust else advice}"
        ) from error


def is_safetensors(path: Path) -> bool:
    """Such a file has the header's length, and then the header as a JSON object."""
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def read_safetensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The tensors and the metadata."""
    try:
        with safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in sorted(file.keys())}, file.metadata() or {}
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
