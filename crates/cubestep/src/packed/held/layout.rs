//! How an attribute's numbers lie in its buffers.

use std::ops::Range;
use std::sync::Arc;

use crate::check;
use crate::error::Checked;
use crate::tensor::Holder;

/// The most columns in a table.
pub const MAX_COLUMNS: usize = 4096;

/// How an attribute's weights and its gradient lie in memory. Every layout gives the same numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// `index = column * rows + row`.
    ColumnMajor,
    /// `index = row * columns + column`. This is the fastest with a visibility mask.
    RowMajor,
    /// `index = row * pitch + column`, as in a CubeCL tensor whose rows are padded. The padding is never
    /// touched, and the last row need not have it.
    Pitched(usize),
}

/// An attribute that has been checked, apart from its rows.
#[derive(Clone)]
pub(in crate::packed) struct AttributeSpec {
    pub name: Arc<str>,
    pub columns: Range<usize>,
    pub layout: Layout,
    pub holder: Holder,
    /// Whether each row has one second moment.
    pub has_row_moment: bool,
    /// Whether adopted weights have gone to buffers of the optimizer's own.
    pub is_moved: bool,
    /// The scene's steps in which the attribute had no gradient.
    pub missed_steps: u32,
}

impl AttributeSpec {
    pub fn width(&self) -> usize {
        self.columns.len()
    }

    /// The elements that a row takes, padding included.
    pub fn pitch(&self) -> usize {
        match self.layout {
            Layout::Pitched(pitch) => pitch,
            _ => self.width(),
        }
    }

    /// The columns of the table of moments, and the numbers in each: pairs, or else first moments and a last column.
    pub fn moment_columns(&self) -> (usize, usize) {
        if self.has_row_moment { (self.width() + 1, 1) } else { (self.width(), 2) }
    }

    /// The moments of a row.
    pub fn moments_in_row(&self) -> usize {
        let (columns, item) = self.moment_columns();
        columns * item
    }

    /// Checks that `usize` can count the bytes of `rows` rows.
    pub fn check_rows(&self, rows: usize) -> Checked {
        let len = rows as u64 * self.pitch() as u64;
        let name = format_args!("the length of {:?}", self.name);
        check::at_most(name, len, check::addressable(u64::MAX))
    }

    /// The attribute once its arrays are in new buffers.
    pub fn moved(&self) -> Self {
        Self { is_moved: self.holder == Holder::Adopted, ..self.clone() }
    }

    /// The layout without padding, which the moments and the host's arrays have.
    pub fn dense(&self) -> Layout {
        if self.layout == Layout::ColumnMajor { Layout::ColumnMajor } else { Layout::RowMajor }
    }

    /// Checks that a buffer of `len` elements holds `rows` rows in this layout.
    pub fn check_len(&self, name: impl std::fmt::Display, len: usize, rows: usize) -> Checked {
        let full = rows * self.pitch();
        let fits = len <= full && len + (self.pitch() - self.width()) >= full;
        let table = format_args!("a table of {rows} rows of {}", self.pitch());
        check::length(name, len, table, if fits { len } else { full })
    }
}

/// The runs that the rows `some` take in a dense table of `rows` rows of `width`.
pub(in crate::packed) fn runs(
    layout: Layout,
    rows: usize,
    width: usize,
    some: Range<usize>,
) -> impl Iterator<Item = Range<usize>> {
    let (lines, step) = if layout == Layout::ColumnMajor { (width, 1) } else { (1, width) };
    (0..lines).map(move |line| line * rows + some.start * step..line * rows + some.end * step)
}
