"""The keys and the checksums of the file format, which `docs/checkpoints.md` describes."""

import ctypes
import zlib
from collections.abc import Mapping

import torch

#: The version that the converter writes if every array has a number for each element.
VERSION = "1"
#: The newest version, whose arrays may have other extents, and be as the device held them.
COMPACT = 2

VERSION_KEY = "cubestep.version"
MANIFEST_KEY = "cubestep.manifest"
SHARE_KEY = "cubestep.share"
CHECKSUMS_KEY = "cubestep.checksums"
#: Tells an importer whose layouts the tensors have. PyTorch's `Linear` weights are [out, in].
ORIGIN_KEY = "cubestep.origin"
TORCH = "torch"
KEYS = (VERSION_KEY, MANIFEST_KEY, SHARE_KEY, CHECKSUMS_KEY, ORIGIN_KEY)
OWN_PREFIX = "cubestep."
USER_PREFIX = "user."

STEP = "step"
WEIGHTS = "weights"
MASTER = "master_weights"
AVERAGE = "average_weights"

#: The extent of an array that has one number for each element of its tensor.
ELEMENT = "element"


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, with no copy and no NumPy."""
    size = tensor.numel() * tensor.element_size()
    if size == 0:
        return memoryview(b"")
    array = (ctypes.c_char * size).from_address(tensor.data_ptr())
    # The view keeps the array alive, and the array must keep the tensor alive.
    array.tensor = tensor
    return memoryview(array)


def metadata_checksum(metadata: Mapping[str, str]) -> int:
    """The CRC-32 of cubestep's and the user's keys and values, each followed by a zero byte."""
    checksum = 0
    # The order of code points, by which Python sorts, is that of their UTF-8 bytes.
    for key in sorted(metadata):
        if key != CHECKSUMS_KEY and key.startswith((OWN_PREFIX, USER_PREFIX)):
            checksum = zlib.crc32(f"{key}\0{metadata[key]}\0".encode(), checksum)
    return checksum
