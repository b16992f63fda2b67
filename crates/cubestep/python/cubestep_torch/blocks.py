"""Decodes 8-bit state, which `kernels/src/number/blocks.rs` describes.

A tile of 4,096 elements is stored as 256 header bytes and then four bursts of 1,024 codes. A burst
has 64 units, and a unit's block is four lanes of each of four rows. The last tile has only the
bursts that it needs.
"""

import torch

UNITS, ROWS, LANES, BURSTS = 64, 4, 4, 4
BURST = UNITS * ROWS * LANES
TILE = BURSTS * BURST
HEADER_BYTES = UNITS * BURSTS
TILE_BYTES = HEADER_BYTES + TILE

#: The bits of an f32 that lie below those of a code, on the fine grid and on the coarse ones.
FINE, COARSE_SIGNED, COARSE_SQUARE = 20, 22, 23
#: The headers from this one on are of the coarse grid, with windows so many binades apart.
FIRST_COARSE, COARSE_SPACING = 242, 16
#: The tiles that are decoded at a time, which bounds the temporary arrays.
TILES_AT_ONCE = 256


def size_in_bytes(length: int) -> int:
    return -(-length // TILE) * HEADER_BYTES + -(-length // BURST) * BURST


def decode(data: torch.Tensor, length: int, *, signed: bool) -> torch.Tensor:
    """The `length` f32 numbers that the bytes in `data` hold."""
    values = torch.empty(length, dtype=torch.float32, device="cpu")
    pieces = torch.split(data, TILES_AT_ONCE * TILE_BYTES)
    for piece, out in zip(pieces, torch.split(values, TILES_AT_ONCE * TILE), strict=True):
        whole = torch.cat([piece, piece.new_zeros(-len(piece) % TILE_BYTES)])
        out.copy_(_decode_tiles(whole.view(-1, TILE_BYTES).int(), signed)[: len(out)])
    return values


def _decode_tiles(tiles: torch.Tensor, signed: bool) -> torch.Tensor:
    # Both are brought into the elements' order: tile, burst, row, unit, lane.
    headers = tiles[:, :HEADER_BYTES].reshape(-1, UNITS, BURSTS).mT[:, :, None, :, None]
    codes = tiles[:, HEADER_BYTES:].reshape(-1, BURSTS, UNITS, LANES, ROWS).permute(0, 1, 4, 2, 3)

    is_fine = headers < FIRST_COARSE
    bottom = torch.where(is_fine, headers, (headers - FIRST_COARSE) * COARSE_SPACING) << 23
    height = codes & (127 if signed else 255)
    coarse = COARSE_SIGNED if signed else COARSE_SQUARE
    bits = bottom + torch.where(is_fine, height << FINE, height << coarse)
    if signed:
        bits = bits.masked_fill(height == 0, 0) | (codes - height) << 24
    return bits.reshape(-1).view(torch.float32)
