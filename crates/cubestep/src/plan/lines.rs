//! Chooses how a tensor's [lines](cubestep_kernels::tile::lines) are summed and read.

use cubestep_kernels::tile::lines::{LineKind, SHORT};
use cubestep_kernels::tile::walk::TILE;

/// A team that sums a panel has this many units side by side, so a narrower matrix leaves some
/// idle.
const LEAST_PANEL_COLUMNS: usize = 32;

/// The arrays that the sums of pieces bind: the scratch memory, and the state of rows and columns.
const ARRAYS_OF_PIECES: usize = 3;

/// The kind for matrices of `rows` by `columns`, whose lines have `state_arrays` arrays of state.
/// An update of such a tensor has `spare_bindings` bindings to spare.
pub(crate) fn kind_of(
    rows: usize,
    columns: usize,
    state_arrays: usize,
    spare_bindings: usize,
) -> LineKind {
    let is_thin = rows.min(columns) <= SHORT;
    let reads_state = is_thin && state_arrays <= spare_bindings;
    LineKind {
        short_rows: (rows <= SHORT).then_some(rows),
        short_columns: (columns <= SHORT).then_some(columns),
        by_units: is_thin || columns < LEAST_PANEL_COLUMNS || rows * columns <= TILE,
        state_arrays: if reads_state { state_arrays } else { 0 },
        // That depends on where a step finds the weights.
        has_whole_vectors: false,
    }
}

/// The most arrays that a launch for `kind` binds, where the update alone would bind `arrays`.
pub(crate) fn arrays_with_lines(arrays: usize, kind: LineKind) -> usize {
    let of_update = arrays + kind.state_arrays;
    if kind.by_units { of_update.max(ARRAYS_OF_PIECES) } else { of_update }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_matrix_has_scratch_memory_for_more_than_a_quarter_of_its_elements() {
        let sides = || (1..70).chain([127, 128, 129, 256, 257, 5000]);
        for (rows, columns) in sides().flat_map(|rows| sides().map(move |columns| (rows, columns)))
        {
            let words = kind_of(rows, columns, 2, 2).scratch_words(1, rows, columns);
            // A matrix of up to three elements has its mean, and nothing else.
            assert!(words <= (rows * columns / 4).max(1), "{rows} by {columns} takes {words}");
        }
    }
}
