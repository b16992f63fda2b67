//! The *lines* of a tensor: the rows and the columns of its last two axes.
//!
//! A tensor with state for its lines has these numbers in scratch memory, in this order:
//!
//! 1. A copy of each row's state, and then of each column's.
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

/// The words of scratch memory for the lines of `matrices` matrices.
pub fn scratch_words(matrices: usize, rows: usize, columns: usize) -> usize {
    let (across, down) = (columns.div_ceil(PANEL_COLUMNS), rows.div_ceil(PANEL_ROWS));
    matrices * (1 + rows * (1 + across) + columns * (1 + down))
}

#[derive(CubeType, CubeLaunch, Clone, Copy)]
pub struct Lines {
    /// The index of the first row's state in the scratch memory.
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

    /// Appends three vectors for row number `row` of a burst: the state of each element's row, that of its column,
    /// and the mean of the rows in its matrix. The scratch memory is the last of `extras`.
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
        let mut means = Vector::<u32, N>::zeroed();
        #[unroll]
        for lane in 0..lanes {
            let element = rows.element(lanes, row * lanes + lane);
            let line = element / self.columns;
            let matrix = line / self.rows;
            let column = element - (line - matrix) * self.columns;
            of_rows.insert(lane, extras.word(scratch, self.first + line));
            of_columns.insert(lane, extras.word(scratch, self.first + self.all_rows() + column));
            means.insert(lane, extras.word(scratch, self.first_mean() + matrix));
        }
        values.push(Vector::<f32, N>::reinterpret(of_rows));
        values.push(Vector::<f32, N>::reinterpret(of_columns));
        values.push(Vector::<f32, N>::reinterpret(means));
    }
}
