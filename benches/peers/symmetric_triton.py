"""A batched product whose result is symmetric, in tiles of one triangle. For muon_baseline.py."""

import torch
import triton
import triton.language as tl

SIZE, DEPTH = 128, 64
CONFIGS = [
    triton.Config({}, num_warps=warps, num_stages=stages)
    for warps, stages in ((4, 3), (8, 3), (8, 4), (4, 5))
]


@triton.autotune(CONFIGS, key=["side", "terms", "left_row", "IS_POLYNOMIAL"])  # type: ignore[misc]
@triton.jit  # type: ignore[misc]
def kernel(
    out: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    side: tl.tensor,
    terms: tl.tensor,
    left_row: tl.tensor,
    left_term: tl.tensor,
    right_term: tl.tensor,
    right_column: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    IS_POLYNOMIAL: tl.constexpr,
    SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    matrix = tl.program_id(1).to(tl.int64)
    # The root may be off by one.
    y = tl.sqrt(2.0 * tile).to(tl.int32)
    y -= (y * (y + 1) // 2 > tile).to(tl.int32)
    y += ((y + 1) * (y + 2) // 2 <= tile).to(tl.int32)
    x = tile - y * (y + 1) // 2
    rows = y * SIZE + tl.arange(0, SIZE)
    columns = x * SIZE + tl.arange(0, SIZE)
    along = tl.arange(0, DEPTH)
    left += matrix * side * terms
    right += matrix * side * terms
    out += matrix * side * side

    lefts = left + rows[:, None] * left_row + along[None, :] * left_term
    rights = right + along[:, None] * right_term + columns[None, :] * right_column
    sums = tl.zeros((SIZE, SIZE), tl.float32)
    for _ in range(0, terms, DEPTH):
        sums = tl.dot(tl.load(lefts), tl.load(rights), sums)
        lefts += DEPTH * left_term
        rights += DEPTH * right_term

    own = rows[:, None] * side + columns[None, :]
    if IS_POLYNOMIAL:
        diagonal = tl.where(rows[:, None] == columns[None, :], a, 0.0)
        sums = c * sums + b * tl.load(left + own).to(tl.float32) + diagonal
    halves = sums.to(tl.float16)
    tl.store(out + own, halves)
    if x != y:
        tl.store(out + columns[:, None] * side + rows[None, :], tl.trans(halves))


def symmetric(
    left: torch.Tensor, right: torch.Tensor, triple: tuple[float, float, float] | None = None
) -> torch.Tensor:
    """`left @ right`, or with a triple, `a I + b left + c left @ right`."""
    count, side, terms = left.shape
    assert side % SIZE == 0 and terms % DEPTH == 0
    out = torch.empty(count, side, side, dtype=left.dtype, device=left.device)
    down = side // SIZE
    kernel[down * (down + 1) // 2, count](
        out,
        left,
        right,
        side,
        terms,
        *left.stride()[1:],
        *right.stride()[1:],
        *(triple or (0.0, 0.0, 0.0)),
        IS_POLYNOMIAL=triple is not None,
        SIZE=SIZE,
        DEPTH=DEPTH,
    )
    return out
