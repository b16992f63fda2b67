"""Puts a checkpoint's tensors into PyTorch's names and layouts.

Burn holds a `Linear`'s weight as [in, out], and calls a norm's parameters `gamma` and `beta`. Its
adapter notes both differences in the metadata. The shape of a square matrix shows neither layout,
so such a matrix is refused unless the notes or the user give its layout.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

import torch

from . import format
from .errors import listed
from .names import matching, plain_names
from .reader import Checkpoint, SavedTensor
from .tensors import Weights

#: The key of the Burn adapter's notes in the user's metadata.
BURN_KEY = "cubestep-burn"

_TORCH_WORDS = {"gamma": "weight", "beta": "bias", "alpha": "weight"}

Rename = Callable[[str], str]


@dataclass(frozen=True)
class _Notes:
    #: `None` in a checkpoint of release 0.1.1.
    transposed: frozenset[str] | None = None
    torch_names: dict[str, str] = field(default_factory=dict)
    #: The parameters that were frozen, and had no state.
    frozen: frozenset[str] = frozenset()
    #: The running statistics, which only a sharded run stores.
    statistics: dict[str, torch.Tensor] = field(default_factory=dict)


def _from_bits(bits: list[int]) -> torch.Tensor:
    return torch.tensor(bits, dtype=torch.uint32, device="cpu").view(torch.float32)


def _notes_of(checkpoint: Checkpoint) -> _Notes | None:
    """`None` unless the checkpoint may be Burn's."""
    if BURN_KEY not in checkpoint.metadata:
        # Release 0.1.0 wrote no notes and no holders. Its Burn adapter stored no weights.
        may_be_first_burns = all(
            tensor.holder is None and format.WEIGHTS not in tensor.arrays
            for tensor in checkpoint.tensors.values()
        )
        # The shares of release 0.1.1 have no notes either, so Burn's look like any others.
        may_be_burns = may_be_first_burns or checkpoint.label is not None
        return _Notes() if may_be_burns and checkpoint.origin is None else None
    try:
        notes = json.loads(checkpoint.metadata[BURN_KEY])
        # A converted file has such notes only as metadata that its run once loaded.
        if "transposed" not in notes and checkpoint.origin == format.TORCH:
            return None
        return _Notes(
            transposed=frozenset(notes["transposed"]) if "transposed" in notes else None,
            torch_names={name: str(own) for name, own in notes.get("torch_names", {}).items()},
            frozen=frozenset(notes.get("frozen", [])),
            statistics={
                name: _from_bits(own["bits"]).view(own["shape"])
                for name, own in notes.get("statistics", {}).items()
            },
        )
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
        raise ValueError(f"the metadata {BURN_KEY!r} is not Burn's own: {error!r}") from error


class Layout:
    """How a checkpoint's tensors correspond to the `weights` of a PyTorch model."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        weights: Weights,
        transpose: Sequence[str] | None = None,
        rename: Rename | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.weights = weights
        self.patterns = [transpose] if isinstance(transpose, str) else transpose
        self.rename = rename
        self.notes = _notes_of(checkpoint)
        self.plain = plain_names(weights)
        self.model_names = {*weights, *self.plain.values()}
        matrices = [key for key, tensor in weights.items() if tensor.ndim == 2]
        for pattern in self.patterns or ():
            if pattern and not any(self._matches(key, pattern) for key in matrices):
                raise ValueError(f"--transpose {pattern} matches none of {listed(matrices)}")

    def torch_name(self, name: str) -> str:
        """PyTorch's name for a tensor of the run that wrote the checkpoint."""
        if self.notes is not None:
            name = self.notes.torch_names.get(name, name)
        if self.rename is not None:
            name = self.rename(name)
        if self.notes is None or name in self.model_names:
            return name
        layer, dot, last = name.rpartition(".")
        translated = layer + dot + _TORCH_WORDS.get(last, last)
        return translated if translated in self.model_names else name

    def frozen(self) -> set[str]:
        """The model's keys for the parameters to which Burn has given no state yet."""
        names = {self.torch_name(name) for name in self.notes.frozen} if self.notes else set()
        return set(matching(names, self.weights.keys()).values())

    def statistics(self, buffers: Weights) -> dict[str, torch.Tensor]:
        """The checkpoint's running statistics, by their keys in the model's `buffers`."""
        stored = self.notes.statistics if self.notes else {}
        named = {self.torch_name(name): values for name, values in stored.items()}
        keys = matching(named.keys(), buffers.keys())
        for name, values in named.items():
            if name not in keys or buffers[keys[name]].shape != values.shape:
                raise ValueError(
                    f"the model has no buffer {name!r} of shape {list(values.shape)}: if only the "
                    "name differs, pass --rename OLD=NEW (rename= in Python)"
                )
        return {keys[name]: values for name, values in named.items()}

    def tensors(self, keys: Sequence[str]) -> dict[str, SavedTensor]:
        """The checkpoint's tensors. Those that are among `keys` are keyed and laid out as those."""
        named: dict[str, SavedTensor] = {}
        for tensor in self.checkpoint.tensors.values():
            name = self.torch_name(tensor.name)
            if name in named:
                raise ValueError(f"{named[name].name!r} and {tensor.name!r} both become {name!r}")
            named[name] = tensor
        found = {key: named.pop(name) for key, name in matching(keys, named.keys()).items()}
        turned = {key: self._is_transposed(key, tensor) for key, tensor in found.items()}
        if doubtful := [key for key, is_turned in turned.items() if is_turned is None]:
            raise ValueError(
                f"the checkpoint may be Burn's, and does not say whether {listed(doubtful)} are "
                "[in, out], as a Linear is there. If it is Burn's, load and save it with this "
                "release of cubestep, or pass --transpose PATTERN for each Linear's weight. If it "
                "has PyTorch's layout, pass --transpose '' (transpose=[...] or [] in Python)"
            )
        for key, tensor in found.items():
            named[key] = _transposed(tensor, self.weights[key].shape) if turned[key] else tensor
        return named

    def _matches(self, key: str, pattern: str) -> bool:
        return fnmatchcase(key, pattern) or fnmatchcase(self.plain[key], pattern)

    def _is_transposed(self, key: str, tensor: SavedTensor) -> bool | None:
        """`None` if nothing tells."""
        shape = list(self.weights[key].shape)
        if len(shape) != 2 or (self.notes is None and self.patterns is None):
            return False
        if self.patterns is None and self.notes and self.notes.transposed is not None:
            return tensor.name in self.notes.transposed
        if tensor.shape is not None and shape[0] != shape[1]:
            return tensor.shape == shape[::-1]
        if self.patterns is not None:
            return any(self._matches(key, pattern) for pattern in self.patterns)
        # A single row has the same elements in both layouts.
        return False if min(shape) <= 1 else None


def _transposed(tensor: SavedTensor, shape: Sequence[int]) -> SavedTensor:
    """The matrix `tensor` with its axes swapped, which should give it `shape`."""
    stored = [shape[1], shape[0]]
    if tensor.shape not in (None, stored):
        raise ValueError(
            f"{tensor.name!r} has the shape {tensor.shape} in the file, whose transpose is not "
            f"{list(shape)}. If PyTorch holds it as [in, out] too, pass --transpose PATTERN for "
            "the matrices that do differ, or --transpose '' for none (transpose=[...] in Python)"
        )
    # Adafactor's statistics of the rows become those of the columns.
    names = {"row_var": "col_var", "col_var": "row_var"}
    extents = {"row": "column", "column": "row"}
    arrays = {
        names.get(array, array): [
            replace(piece, extent=extents.get(piece.extent, piece.extent)) for piece in pieces
        ]
        for array, pieces in tensor.arrays.items()
    }
    return replace(tensor, shape=list(shape), arrays=arrays, is_transposed=True)
