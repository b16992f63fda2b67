"""Opens and verifies a checkpoint: one file of either version, or a folder of shares."""

import json
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from . import blocks, format

MAX_SHARES = 1 << 16
MAX_STEP = 2**32 - 1


@dataclass(frozen=True)
class Piece:
    """The elements of one array that one file holds."""

    start: int
    length: int
    data: torch.Tensor
    code: str | None
    #: What it has one number for. Only an array of elements is cut into shards.
    extent: str

    def values(self) -> torch.Tensor:
        if self.code is None:
            return self.data
        return blocks.decode(self.data, self.length, signed=self.code == "signed")


@dataclass
class SavedTensor:
    name: str
    group: str
    total: int
    shape: list[int] | None
    #: "owned", "adopted" or "lent". The first release did not write it.
    holder: str | None
    step: int
    arrays: dict[str, list[Piece]] = field(default_factory=dict)
    #: The tensor's rate is its group's rate times this factor.
    lr_factor: float = 1.0
    #: The share that the average has yet to take from the weights, for steps with no gradient.
    average_owes: float = 0.0
    #: Whether the file holds the transpose of the matrix that `shape` describes.
    is_transposed: bool = False
    #: Whether Muon took the tensor for several matrices.
    has_several_matrices: bool = False

    def has_elements(self) -> bool:
        return any(self.arrays.values())

    def _pieces(self, array: str) -> list[Piece]:
        if array not in self.arrays:
            raise ValueError(f"the file has no {array} of {self.name!r}")
        return self.arrays[array]

    def array(self, name: str) -> torch.Tensor:
        """An array with a number for each element, whole and in f32."""
        return self._join(name, self._pieces(name))

    def uncut(self, name: str, extent: str, length: int) -> torch.Tensor:
        """An array of another extent, in f32. Each share with elements of the tensor has it all."""
        pieces = self._pieces(name)
        if {(piece.extent, piece.length) for piece in pieces} != {(extent, length)}:
            raise ValueError(f"{name} of {self.name!r} does not have one number for each {extent}")
        return pieces[0].values().to(torch.float32, copy=True)

    def weights(self) -> torch.Tensor | None:
        """The values that should replace the model's weights, if the checkpoint has any."""
        master = self.arrays.get(format.MASTER)
        if format.WEIGHTS in self.arrays:
            # A compact file has owned weights twice, and the master copy is the more exact.
            exact = {(piece.start, piece.length): piece for piece in master or []}
            pieces = [exact.get((p.start, p.length), p) for p in self.arrays[format.WEIGHTS]]
            return self._join(format.WEIGHTS, pieces)
        # The master copy of lent weights may be older than they are, or may never have been filled.
        if master is None or self.holder == "lent":
            return None
        values = self._join(format.MASTER, master)
        # The first release did not mark lent weights, but their unfilled master copy is all zeros.
        return values if self.holder is not None or values.view(torch.int32).any() else None

    def _join(self, array: str, pieces: list[Piece]) -> torch.Tensor:
        pieces, end = sorted(pieces, key=lambda piece: piece.start), 0
        for piece in pieces:
            if piece.extent != format.ELEMENT:
                raise ValueError(f"{array} of {self.name!r} has a number for each {piece.extent}")
            if piece.start < end:
                raise ValueError(f"element {piece.start} of {self.name!r} is in two shares")
            if piece.start > end:
                break
            end += piece.length
        if end < self.total:
            raise ValueError(
                f"element {end} of {array} of {self.name!r} is missing. "
                "If the file is one share, pass the folder of all shares"
            )
        whole = torch.empty(self.total, dtype=torch.float32, device="cpu")
        for piece in pieces:
            whole[piece.start : piece.start + piece.length] = piece.values()
        if self.is_transposed and self.shape is not None:
            return whole.view(self.shape[::-1]).T.reshape(-1)
        return whole


@dataclass(frozen=True)
class SavedGroup:
    rule: str
    settings: dict[str, Any]


@dataclass
class Checkpoint:
    groups: dict[str, SavedGroup]
    tensors: dict[str, SavedTensor]
    #: The dynamic loss scale and its count of clean steps.
    loss_scale: tuple[float, int] | None
    skipped_steps: int
    metadata: dict[str, str]
    #: Which share of which set the file is.
    label: str | None
    #: "torch" in a file of the converter's.
    origin: str | None


def open_checkpoint(path: Path) -> Checkpoint:
    """The checkpoint at `path`, all of which has been compared with its checksums."""
    if not path.is_dir():
        return _open_file(path)
    committed = _read_index(path)
    while True:
        try:
            return _open_set(path, *committed)
        except (OSError, ValueError):
            # A commit by another process deletes the set that the index named a moment ago.
            tried, committed = committed, _read_index(path)
            if committed == tried:
                raise


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turns whatever a malformed file causes into a `ValueError` that names the file."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing, or is not a plain file")
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    except (SafetensorError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a whole cubestep checkpoint: {error!r}") from error


def _read_index(folder: Path) -> tuple[str, int]:
    path = folder / "index.json"
    with _reading(path):
        index = json.loads(path.read_bytes())
        _version(str(index["version"]))
        if not 0 < _count(index["shares"]) <= MAX_SHARES:
            raise ValueError(f"it counts {index['shares']} shares")
        return f"{int(index['set'], 16):016x}", index["shares"]


def _open_set(folder: Path, set_id: str, count: int) -> Checkpoint:
    shares: list[Checkpoint] = []
    for number in range(count):
        path = folder / f"share-{number}.{set_id}.safetensors"
        share, label = _open_file(path), f"share {number} of {count} in set {set_id}"
        if share.label != label:
            raise ValueError(f"{path} is stale: it is {share.label or 'no share'}, not {label}")
        if shares and (difference := _merge(shares[0], share)):
            raise ValueError(f"{path} differs from the shares before it in {difference}")
        shares.append(share)
    return shares[0]


def _merge(whole: Checkpoint, share: Checkpoint) -> str | None:
    """Take in a further share, or else say what it disagrees about."""
    if share.groups != whole.groups:
        return "its groups"
    if share.loss_scale != whole.loss_scale:
        return "its loss scale"
    if share.tensors.keys() != whole.tensors.keys():
        return "its tensors"
    for name, new in share.tensors.items():
        old = whole.tensors[name]
        shapes_differ = None not in (old.shape, new.shape) and old.shape != new.shape
        if (new.group, new.total) != (old.group, old.total) or shapes_differ:
            return f"the group or the shape of {name!r}"
        if new.lr_factor != old.lr_factor:
            return f"the lr_factor of {name!r}"
        # A shard with no element of a tensor gets no gradient for it, so its count means nothing.
        if new.has_elements() and not old.has_elements():
            whole.tensors[name] = new
        elif new.has_elements() == old.has_elements():
            if new.has_elements() and new.step != old.step:
                return f"the step count of {name!r}"
            if new.has_elements() and new.average_owes != old.average_owes:
                return f"what the average of {name!r} owes"
            old.step = max(old.step, new.step)
            # One lent share makes the whole master copy doubtful.
            old.holder = "lent" if old.holder == "lent" else new.holder
            old.shape = new.shape if old.shape is None else old.shape
            for array, pieces in new.arrays.items():
                old.arrays.setdefault(array, []).extend(pieces)
    return None


def _count(value: object) -> int:
    if not isinstance(value, int) or value < 0:
        raise ValueError(f"{value!r} is not a count")
    return value


def _version(text: str | None) -> int:
    if text is None:
        raise ValueError("it is not a cubestep checkpoint")
    if text not in map(str, range(1, format.COMPACT + 1)):
        raise ValueError(f"it has format version {text}, and this reads 1 to {format.COMPACT}")
    return int(text)


def _open_file(path: Path) -> Checkpoint:
    with _reading(path):
        with safe_open(path, "pt") as file:
            metadata: dict[str, str] = file.metadata() or {}
            version = _version(metadata.get(format.VERSION_KEY))
            _expect_known_keys(metadata)
            # The tensors are mapped from the file, which may be rewritten after the check.
            entries = {key: file.get_tensor(key).clone() for key in sorted(file.keys())}
        # Files of the first release have no checksums.
        if version >= format.COMPACT or format.CHECKSUMS_KEY in metadata:
            _verify(metadata, entries)

        manifest = json.loads(metadata[format.MANIFEST_KEY])
        groups = {g["name"]: SavedGroup(g["rule"], dict(g["settings"])) for g in manifest["groups"]}
        if len(groups) < len(manifest["groups"]):
            raise ValueError("two of its groups have one name")
        scale = manifest.get("loss_scale")
        return Checkpoint(
            groups=groups,
            tensors=_tensors(manifest["tensors"], entries, version),
            loss_scale=(float(scale["scale"]), _count(scale["clean_steps"])) if scale else None,
            skipped_steps=_count(manifest.get("skipped_steps", 0)),
            metadata={
                key.removeprefix(format.USER_PREFIX): value
                for key, value in metadata.items()
                if key.startswith(format.USER_PREFIX)
            },
            label=metadata.get(format.SHARE_KEY),
            origin=metadata.get(format.ORIGIN_KEY),
        )


def _expect_known_keys(metadata: dict[str, str]) -> None:
    """A flipped bit in either half of the checksums' key would otherwise turn the checks off."""
    for key in metadata.keys() - set(format.KEYS):
        has_half = key.startswith(format.OWN_PREFIX) or key.endswith("checksums")
        if has_half and not key.startswith(format.USER_PREFIX):
            raise ValueError(f"its metadata is damaged: it has the unknown key {key!r}")


def _verify(metadata: dict[str, str], entries: dict[str, torch.Tensor]) -> None:
    digits = metadata.get(format.CHECKSUMS_KEY, "")
    if len(digits) != 8 * (1 + len(entries)) or not re.fullmatch("[0-9a-fA-F]*", digits):
        raise ValueError("it does not have one checksum for each entry")
    first, *checksums = (int(digits[at : at + 8], 16) for at in range(0, len(digits), 8))
    if format.metadata_checksum(metadata) != first:
        raise ValueError("its metadata is damaged: it does not match its checksum")
    for (key, data), checksum in zip(entries.items(), checksums, strict=True):
        if zlib.crc32(format.bytes_of(data)) != checksum:
            tensor, _, array = key.rpartition("/")
            raise ValueError(
                f"{array} of tensor {tensor!r} is damaged: it does not match its checksum"
            )


def _tensors(
    listed: list[dict[str, Any]], entries: dict[str, torch.Tensor], version: int
) -> dict[str, SavedTensor]:
    records, tensors = {record["name"]: record for record in listed}, {}
    if len(records) < len(listed):
        raise ValueError("two of its tensors have one name")
    for name, record in records.items():
        step, total = entries[f"{name}/{format.STEP}"], _count(record["total"])
        if step.dtype != torch.int64 or step.numel() != 1 or not 0 <= int(step) <= MAX_STEP:
            raise ValueError(f"the step count of {name!r} is not one")
        shape, holder = record.get("shape"), record.get("holder")
        if shape is not None and math.prod(map(_count, shape)) != total:
            raise ValueError(f"{name!r} has {total} elements, which do not fill its shape {shape}")
        if holder not in (None, "owned", "adopted", "lent"):
            raise ValueError(f"{name!r} has the unknown holder {holder!r}")
        factor = record.get("lr_factor", 1.0)
        if not isinstance(factor, int | float) or not 0 <= factor < math.inf:
            raise ValueError(f"the lr_factor of {name!r} is {factor!r}")
        tensors[name] = SavedTensor(
            name,
            str(record["group"]),
            total,
            shape,
            holder,
            int(step),
            lr_factor=float(factor),
            average_owes=_share_owed(name, record.get("average")),
            has_several_matrices=record.get("layout") not in (None, {"axes": "filters"}),
        )
    for key, data in entries.items():
        name, _, array = key.rpartition("/")
        if name not in tensors:
            raise ValueError(f"its entry {key!r} belongs to no tensor")
        if array != format.STEP:
            piece = _piece(records[name], array, data.reshape(-1), version)
            tensors[name].arrays[array] = [piece] if piece.length else []
    return tensors


def _share_owed(name: str, clock: dict[str, Any] | None) -> float:
    if clock is None:
        return 0.0
    owed, rate = float(clock["owed"]), float(clock["rate"])
    if not (0 <= owed <= 1 and 0 <= rate <= 1):
        raise ValueError(f"the average of {name!r} has the clock {clock!r}")
    return 1 - (1 - owed) * math.pow(1 - rate, _count(clock["idle_steps"]))


def _piece(record: dict[str, Any], array: str, data: torch.Tensor, version: int) -> Piece:
    what, is_compact = f"{array} of {record['name']!r}", version >= format.COMPACT
    described = record.get("arrays", {}).get(array, {}) if is_compact else {}
    length, code = _count(described.get("len", len(data))), described.get("code")
    extent = str(described.get("extent", format.ELEMENT))
    start = _count(record["start"]) if extent == format.ELEMENT else 0
    if code is None:
        types = (torch.float32, torch.float16, torch.bfloat16) if is_compact else (torch.float32,)
        fits = data.dtype in types and len(data) == length
    else:
        is_known = code in ("signed", "square") and array not in (format.WEIGHTS, format.MASTER)
        fits = is_known and data.dtype == torch.uint8 and len(data) == blocks.size_in_bytes(length)
    if not fits or start + length > record["total"]:
        raise ValueError(f"{what} has a type or a size that does not fit its tensor")
    return Piece(start, length, data, code, extent)
