//! The *lines* of a tensor: the rows and the columns of its last two axes.
//!
//! A tensor with state for its lines has these numbers in scratch memory, in this order:
//!
//! 1. The *term* of each row, and then of each column, which is what the rule makes of the line's state.
//! 2. The mean of the rows' state in each matrix.
//! 3. Each row's sum of squares in the first *panel* across, then in the second, and so on.
//! 4. The same for the columns, and the panels down.

use cubecl::prelude::*;

use crate::tile::rows::UnitRows;
use crate::tile::table::{field, word};
use crate::tile::words::Words;

/// The size of a panel, which one team sums at a time.
pub const PANEL_ROWS: usize = 128;
pub const PANEL_COLUMNS: usize = 256;
pub const PANEL_TILES: usize = PANEL_ROWS * PANEL_COLUMNS / crate::tile::walk::TILE;

/// The words of scratch memory for the lines of `matrices` matrices.
pub fn scratch_words(matrices: usize, rows: usize, columns: usize) -> usize {
    let (across, down) = (columns.div_ceil(PANEL_COLUMNS), rows.div_ceil(PANEL_ROWS));
    matrices * (1 + rows * (1 + across) + columns * (1 + down))
}

#[derive(CubeType, CubeLaunch, Clone, Copy)]
pub struct Lines {
    /// The index of the first row's term in the scratch memory.
    pub first: usize,
    pub matrices: usize,
    pub rows: usize,
    pub columns: usize,
}

#[cube]
impl Lines {
    /// Those of the segment whose record begins at `record`. A segment with no elements has no matrices.
    pub fn of(words: &[u32], record: usize) -> Lines {
        let rows = max(word(words, record + field::ROWS), 1);
        let columns = max(word(words, record + field::COLUMNS), 1);
        let len = word(words, record + field::END) - word(words, record + field::START);
        Lines {
            first: word(words, record + field::LINES),
            matrices: len / (rows * columns),
            rows,
            columns,
        }
    }

    pub fn all_rows(&self) -> usize {
        self.matrices * self.rows
    }

    pub fn all_columns(&self) -> usize {
        self.matrices * self.columns
    }

    pub fn panels_across(&self) -> usize {
        self.columns.div_ceil(PANEL_COLUMNS)
    }

    pub fn panels_down(&self) -> usize {
        self.rows.div_ceil(PANEL_ROWS)
    }

    pub fn first_mean(&self) -> usize {
        self.first + self.all_rows() + self.all_columns()
    }

    /// Where the rows' sums begin for panel number `across`.
    pub fn row_sums(&self, across: usize) -> usize {
        self.first_mean() + self.matrices + across * self.all_rows()
    }

    /// Where the columns' sums begin for panel number `down`.
    pub fn column_sums(&self, down: usize) -> usize {
        self.row_sums(self.panels_across()) + down * self.all_columns()
    }

    /// The indices of the terms of `element`'s row and of its column, and the elements from it to the end of its row.
    fn terms_of(&self, element: usize) -> (usize, usize, usize) {
        let line = element / self.columns;
        let column = element - line * self.columns;
        let mut of_column = self.first + self.all_rows() + column;
        // A division costs more than the rule does.
        if self.matrices != 1 {
            of_column += line / self.rows * self.columns;
        }
        (self.first + line, of_column, self.columns - column)
    }

    /// Appends two vectors for row number `row` of a burst: the term of each element's row, and that of its column.
    /// The scratch memory is the last of `extras`.
    pub fn push_values<N: Size>(
        &self,
        values: &mut Sequence<Vector<f32, N>>,
        extras: &Words,
        rows: &UnitRows,
        #[comptime] row: usize,
    ) {
        let (lanes, slots) = (N::value(), extras.count());
        let scratch = comptime!(slots - 1);
        let mut of_rows = Vector::<u32, N>::zeroed();
        let mut of_columns = Vector::<u32, N>::zeroed();
        let mut is_in_one_row = false;
        if comptime!(rows.whole && rows.burst.team.adjacent_lanes()) {
            let (of_row, of_column, rest) = self.terms_of(rows.element(lanes, row * lanes));
            is_in_one_row = rest >= lanes;
            if is_in_one_row {
                of_rows = Vector::new(extras.word(scratch, of_row));
                #[unroll]
                for lane in 0..lanes {
                    of_columns.insert(lane, extras.word(scratch, of_column + lane));
                }
            }
        }
        if !is_in_one_row {
            #[unroll]
            for lane in 0..lanes {
                let (of_row, of_column, _rest) =
                    self.terms_of(rows.element(lanes, row * lanes + lane));
                of_rows.insert(lane, extras.word(scratch, of_row));
                of_columns.insert(lane, extras.word(scratch, of_column));
            }
        }
        values.push(Vector::<f32, N>::reinterpret(of_rows));
        values.push(Vector::<f32, N>::reinterpret(of_columns));
    }
}
