"""Writes a checkpoint, one array at a time.

The writer of the safetensors library needs NumPy and every array at once. It also cannot add
checksums once the arrays are known, and it makes files that only their owner can read.
"""

import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from . import format
from .replace import replacing


@dataclass(frozen=True)
class Array:
    length: int
    #: Makes the array in its turn, as a contiguous f32 tensor on the CPU.
    values: Callable[[], torch.Tensor]
    #: What it has one number for.
    extent: str = format.ELEMENT


def write_file(
    path: Path,
    manifest: Mapping[str, Any],
    steps: Mapping[str, int],
    arrays: Mapping[str, Array],
    user_metadata: Mapping[str, str],
) -> None:
    """Write a file of the oldest version that fits. `steps` and `arrays` are its entries."""
    is_portable = all(array.extent == format.ELEMENT for array in arrays.values())
    metadata = {format.USER_PREFIX + key: value for key, value in user_metadata.items()} | {
        format.VERSION_KEY: format.VERSION if is_portable else str(format.COMPACT),
        format.MANIFEST_KEY: json.dumps(manifest, allow_nan=False),
        format.ORIGIN_KEY: format.TORCH,
    }
    # The step counts go first, so that every entry is aligned.
    layout: list[tuple[str, str, list[int], int]] = [(key, "I64", [], 8) for key in steps]
    layout += [(key, "F32", [array.length], 4 * array.length) for key, array in arrays.items()]
    entries, end = {}, 0
    for key, dtype, shape, size in layout:
        entries[key] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size

    checksums = dict.fromkeys(sorted(entries), 0)

    def header() -> bytes:
        """Its length does not depend on the checksums' values."""
        values = [format.metadata_checksum(metadata), *checksums.values()]
        digits = {format.CHECKSUMS_KEY: "".join(f"{value:08x}" for value in values)}
        text = json.dumps({"__metadata__": metadata | digits} | entries).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    with replacing(path) as file:

        def append(key: str, data: bytes | memoryview) -> None:
            checksums[key] = zlib.crc32(data)
            file.write(data)

        file.write(header())
        for key, step in steps.items():
            append(key, step.to_bytes(8, "little"))
        for key, array in arrays.items():
            append(key, format.bytes_of(array.values()))
        file.seek(0)
        file.write(header())
