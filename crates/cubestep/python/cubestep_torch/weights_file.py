"""The weights that the user passes beside a checkpoint, since Burn and candle save them apart."""

from collections.abc import Mapping
from pathlib import Path

import torch

from .errors import listed, warn
from .layout import Layout
from .loading import is_safetensors, read_safetensors, unpickle
from .names import matching
from .reader import SavedTensor
from .run import Hints
from .tensors import Weights
from .torch_file import model_in

#: The first bytes of Burn's own record: "BURN" as a little-endian number.
_BURNPACK = b"NRUB"


def _read(path: Path, hints: Hints) -> tuple[dict[str, torch.Tensor], bool]:
    """The file's tensors, and whether Burn wrote it."""
    with path.open("rb") as file:
        if file.read(4) == _BURNPACK:
            raise ValueError(f"{path} is Burn's own record: save the model with a SafetensorsStore")
    if is_safetensors(path):
        tensors, metadata = read_safetensors(path)
        return tensors, metadata.get("producer") == "burn"
    saved = unpickle(path, trust=hints.trust_pickle)
    if not isinstance(saved, dict):
        raise ValueError(f"{path} has no state dict")
    is_state_dict = all(isinstance(value, torch.Tensor) for value in saved.values())
    model = saved if is_state_dict else model_in(saved, hints.model_key)
    return {key: value for key, value in model.items() if isinstance(value, torch.Tensor)}, False


def read_weights(
    path: Path, hints: Hints, layout: Layout, tensors: Mapping[str, SavedTensor]
) -> dict[str, torch.Tensor]:
    """The file's values by the model's keys and in the model's layouts."""
    stored, is_from_burn = _read(path, hints)
    model = layout.weights
    # The file may have the model's names already, and those must not be renamed again.
    names = {
        name: name if name in layout.model_names else layout.torch_name(name) for name in stored
    }
    if len(set(names.values())) < len(names):
        raise ValueError(f"two weights of {path} have one name in PyTorch")
    keys = matching(names.values(), model.keys())
    values = {keys[names[name]]: stored[name] for name in stored if names[name] in keys}
    if unused := [name for name in stored if names[name] not in keys]:
        warn(f"the model has no place for {listed(unused)} of {path}: --rename OLD=NEW gives one")

    turned = {key for key in values if key in tensors and tensors[key].is_transposed}
    has_burns_words = any(name.endswith(".gamma") and name != own for name, own in names.items())
    is_doubtful = is_from_burn or has_burns_words
    if _is_in_burns_layout(path, hints, {key: values[key] for key in turned}, model, is_doubtful):
        for key, own in values.items():
            if key in turned or (key not in tensors and _is_frozen_linear(key, own, model[key])):
                values[key] = own.T
    for key, own in values.items():
        # Burn has no tensors without axes.
        if own.shape != model[key].shape and not own.numel() == model[key].numel() == 1:
            raise ValueError(
                f"{key!r} is {list(own.shape)} in {path}, not {list(model[key].shape)}"
            )
    return {key: own.reshape(model[key].shape) for key, own in values.items()}


def _is_in_burns_layout(
    path: Path, hints: Hints, linears: Weights, model: Weights, is_doubtful: bool
) -> bool:
    """Whether the file has these matrices as [in, out]. Burn can write either layout."""
    if hints.weights_layout is not None:
        return hints.weights_layout == "burn"
    oblong = [key for key in linears if model[key].shape[0] != model[key].shape[1]]
    if oblong:
        return bool(linears[oblong[0]].shape != model[oblong[0]].shape)
    if linears and is_doubtful:
        raise ValueError(
            f"{listed(linears)} are square, so {path} does not show its layout: pass "
            "--weights-layout torch if BurnToPyTorchAdapter wrote it, or else --weights-layout burn"
        )
    return False


def _is_frozen_linear(key: str, stored: torch.Tensor, old: torch.Tensor) -> bool:
    """Whether a matrix with no state is transposed. A frozen one still has its old values."""
    if stored.ndim != 2 or stored.shape[::-1] != old.shape:
        return False
    if stored.shape != old.shape or stored.T.to(old.dtype).equal(old):
        return True
    if stored.to(old.dtype).equal(old):
        return False
    raise ValueError(
        f"{key!r} is square and has no state, so its layout is not known: save the weights with "
        "BurnToPyTorchAdapter"
    )
