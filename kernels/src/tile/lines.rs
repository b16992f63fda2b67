//! The *lines* of a tensor: the rows and the columns of its last two axes.
//!
//! A line is summed in *pieces*, each as long as a side of a *panel*. A tensor with state for its
//! lines has these numbers in scratch memory, in this order:
//!
//! 1. The *term* of each row, and then of each column, which is what the rule makes of the line's
//!    state. They are left out if the update [reads the state](LineKind::state_arrays) itself.
//! 2. The mean of the rows' state in each matrix, unless a matrix has one row.
//! 3. Each row's sum of squares in its first piece, then in its second, and so on. They are left
//!    out if one [unit](LineKind::by_units) sums the whole row.
//! 4. The same for the columns.

use cubecl::prelude::*;

use crate::tile::rows::UnitRows;
use crate::tile::table::{field, word};
use crate::tile::walk::{TILE, WIDE_LANES};
use crate::tile::words::{Words, load_run};

/// The size of a panel, which one team sums at a time.
pub const PANEL_ROWS: usize = 128;
pub const PANEL_COLUMNS: usize = 256;
pub const PANEL_TILES: usize = PANEL_ROWS * PANEL_COLUMNS / TILE;

/// The longest side of a matrix that is *short*. Kernels are compiled for each short length, so
/// that the divisions which find an element's lines are cheap.
pub const SHORT: usize = 8;

// `quotient` relies on this.
const _: () = assert!(WIDE_LANES <= 2 * (SHORT + 1));

/// What kernels are compiled for, of a tensor's lines. The default is for large matrices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LineKind {
    /// The number of rows in a matrix, if it is at most [`SHORT`].
    pub short_rows: Option<usize>,
    /// The same for the columns.
    pub short_columns: Option<usize>,
    /// Whether each piece of a line is summed by one unit. If not, a team sums each panel.
    pub by_units: bool,
    /// The arrays of the lines' state that the survey and the update bind, to work out the terms
    /// for themselves. With 0, they read the terms from scratch memory.
    pub state_arrays: usize,
    /// Whether the tensor is one matrix, and no vector of a whole burst crosses the end of a row.
    pub has_whole_vectors: bool,
}

impl LineKind {
    /// Whether the scratch memory holds the terms.
    pub fn keeps_terms(self) -> bool {
        self.state_arrays == 0
    }

    /// Whether the scratch memory holds the means. The mean of one row is that row's state.
    pub fn keeps_means(self) -> bool {
        self.short_rows != Some(1)
    }

    /// Whether the scratch memory may hold sums of pieces.
    pub fn keeps_sums(self) -> bool {
        self.short_rows.is_none() || self.short_columns.is_none()
    }

    /// The words of scratch memory for the lines of `matrices` matrices.
    pub fn scratch_words(self, matrices: usize, rows: usize, columns: usize) -> usize {
        let kept = |pieces: usize| if self.by_units && pieces == 1 { 0 } else { pieces };
        let terms = if self.keeps_terms() { rows + columns } else { 0 };
        let row_sums = rows * kept(columns.div_ceil(PANEL_COLUMNS));
        let column_sums = columns * kept(rows.div_ceil(PANEL_ROWS));
        matrices * (terms + usize::from(self.keeps_means()) + row_sums + column_sums)
    }
}

#[derive(CubeType, CubeLaunch, Clone, Copy)]
pub struct Lines {
    /// Where the tensor's numbers begin in the scratch memory.
    pub first: usize,
    /// Where the tensor begins in the state arrays for rows and for columns.
    pub row_origin: usize,
    pub column_origin: usize,
    pub matrices: usize,
    pub rows: usize,
    pub columns: usize,
    #[cube(comptime)]
    pub kind: LineKind,
}

/// The lines that an element lies in, each counted over the whole tensor.
#[derive(CubeType)]
struct Place {
    matrix: usize,
    row: usize,
    column: usize,
}

/// The side of a matrix that word number `index` of the table holds, as a constant if it is short.
#[cube]
fn side(words: &[u32], index: usize, #[comptime] short: Option<usize>) -> usize {
    if comptime!(short.is_some()) {
        comptime!(short.unwrap_or(1)).runtime()
    } else {
        max(word(words, index), 1)
    }
}

/// `number / divisor`. If `is_near`, the divisor is not short and `number` is less than a vector's
/// length past `first`. All lanes then share one division.
#[cube]
fn quotient(number: usize, first: usize, divisor: usize, #[comptime] is_near: bool) -> usize {
    if comptime!(is_near) {
        let least = first / divisor;
        let rest = number - least * divisor;
        least + usize::cast_from(rest >= divisor) + usize::cast_from(rest >= 2 * divisor)
    } else {
        number / divisor
    }
}

#[cube]
impl Lines {
    /// The lines of the segment whose record begins at `record`. A segment with no elements has no
    /// matrices.
    pub fn of(words: &[u32], record: usize, #[comptime] kind: LineKind) -> Lines {
        let rows = side(words, record + field::ROWS, kind.short_rows);
        let columns = side(words, record + field::COLUMNS, kind.short_columns);
        let len = word(words, record + field::END) - word(words, record + field::START);
        Lines {
            first: word(words, record + field::LINES),
            row_origin: word(words, record + field::ROW_ORIGIN),
            column_origin: word(words, record + field::COLUMN_ORIGIN),
            matrices: len / (rows * columns),
            rows,
            columns,
            kind,
        }
    }

    pub fn all_rows(&self) -> usize {
        self.matrices * self.rows
    }

    pub fn all_columns(&self) -> usize {
        self.matrices * self.columns
    }

    /// The pieces of a row.
    pub fn panels_across(&self) -> usize {
        self.columns.div_ceil(PANEL_COLUMNS)
    }

    /// The pieces of a column.
    pub fn panels_down(&self) -> usize {
        self.rows.div_ceil(PANEL_ROWS)
    }

    /// The sums that the scratch memory holds for a line of `pieces` pieces.
    pub fn kept_sums(&self, pieces: usize) -> usize {
        if comptime!(self.kind.by_units) { select(pieces == 1, 0, pieces) } else { pieces }
    }

    pub fn first_mean(&self) -> usize {
        let mut first = self.first;
        if comptime!(self.kind.keeps_terms()) {
            first += self.all_rows() + self.all_columns();
        }
        first
    }

    /// Where the rows' sums begin for piece number `across`.
    pub fn row_sums(&self, across: usize) -> usize {
        let mut first = self.first_mean();
        if comptime!(self.kind.keeps_means()) {
            first += self.matrices;
        }
        first + across * self.all_rows()
    }

    /// Where the columns' sums begin for piece number `down`.
    pub fn column_sums(&self, down: usize) -> usize {
        self.row_sums(self.kept_sums(self.panels_across())) + down * self.all_columns()
    }

    /// The indices of the terms of `element`'s row and of its column, and the elements from
    /// `element` to the end of its row.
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

    /// The place of lane number `lane` in row number `row` of a burst.
    fn place_of(
        &self,
        rows: &UnitRows,
        #[comptime] lanes: usize,
        #[comptime] row: usize,
        #[comptime] lane: usize,
    ) -> Place {
        let is_run = comptime!(rows.whole && rows.burst.team.adjacent_lanes());
        let is_wide = comptime!(self.kind.short_columns.is_none());
        let is_tall = comptime!(self.kind.short_rows.is_none());
        let first = rows.element(lanes, row * lanes);
        let element =
            if comptime!(is_run) { first + lane } else { rows.element(lanes, row * lanes + lane) };
        let line = quotient(element, first, self.columns, comptime!(is_run && is_wide));
        let matrix = quotient(line, first / self.columns, self.rows, comptime!(is_run && is_tall));
        Place { matrix, row: line, column: element - (line - matrix) * self.columns }
    }

    /// Appends the vectors for row number `row` of a burst. They are the term of each element's row
    /// and that of its column, or else the state of these two lines and the mean of the matrix.
    ///
    /// The scratch memory is the last of `extras`, and any arrays of state come just before it.
    pub fn push_values<N: Size>(
        &self,
        values: &mut Sequence<Vector<f32, N>>,
        extras: &Words,
        rows: &UnitRows,
        #[comptime] row: usize,
    ) {
        if comptime!(self.kind.keeps_terms()) {
            self.push_terms::<N>(values, extras, rows, row);
        } else {
            self.push_state::<N>(values, extras, rows, row);
        }
    }

    fn push_terms<N: Size>(
        &self,
        values: &mut Sequence<Vector<f32, N>>,
        extras: &Words,
        rows: &UnitRows,
        #[comptime] row: usize,
    ) {
        let lanes = N::value();
        let slots = extras.count();
        let scratch = comptime!(slots - 1);
        let mut of_rows = Vector::<u32, N>::zeroed();
        let mut of_columns = Vector::<u32, N>::zeroed();
        let is_run = comptime!(rows.whole && rows.burst.team.adjacent_lanes());
        if comptime!(is_run && self.kind.has_whole_vectors) {
            // With no branch, these loads are in flight together with those of the burst.
            let element = rows.element(lanes, row * lanes);
            let line = element / self.columns;
            let of_column = self.first + self.rows + (element - line * self.columns);
            of_rows = Vector::new(extras.word(scratch, self.first + line));
            of_columns = load_run::<N>(extras, scratch, of_column);
        } else if comptime!(is_run) {
            let (of_row, of_column, rest) = self.terms_of(rows.element(lanes, row * lanes));
            if rest >= lanes {
                of_rows = Vector::new(extras.word(scratch, of_row));
                of_columns = load_run::<N>(extras, scratch, of_column);
            } else {
                let first_column = self.first + self.all_rows();
                #[unroll]
                for lane in 0..lanes {
                    let place = self.place_of(rows, lanes, row, lane);
                    of_rows.insert(lane, extras.word(scratch, self.first + place.row));
                    of_columns.insert(lane, extras.word(scratch, first_column + place.column));
                }
            }
        } else {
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

    fn push_state<N: Size>(
        &self,
        values: &mut Sequence<Vector<f32, N>>,
        extras: &Words,
        rows: &UnitRows,
        #[comptime] row: usize,
    ) {
        let lanes = N::value();
        let slots = extras.count();
        let scratch = comptime!(slots - 1);
        let row_slot = comptime!(scratch - self.kind.state_arrays);
        let column_slot = comptime!(row_slot + 1);
        let mut of_rows = Vector::<u32, N>::zeroed();
        let mut of_columns = Vector::<u32, N>::zeroed();
        let mut means = Vector::<u32, N>::zeroed();
        #[unroll]
        for lane in 0..lanes {
            let place = self.place_of(rows, lanes, row, lane);
            of_rows.insert(lane, extras.word(row_slot, self.row_origin + place.row));
            if comptime!(column_slot < scratch) {
                let index = self.column_origin + place.column;
                of_columns.insert(lane, extras.word(column_slot, index));
            }
            if comptime!(self.kind.keeps_means()) {
                means.insert(lane, extras.word(scratch, self.first_mean() + place.matrix));
            }
        }
        if comptime!(!self.kind.keeps_means()) {
            means = of_rows;
        }
        values.push(Vector::<f32, N>::reinterpret(of_rows));
        values.push(Vector::<f32, N>::reinterpret(of_columns));
        values.push(Vector::<f32, N>::reinterpret(means));
    }
}
