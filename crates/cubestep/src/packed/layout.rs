//! How an attribute's numbers lie in its buffers.

use std::ops::Range;
use std::sync::Arc;

use crate::check;
use crate::error::Checked;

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
pub(super) struct AttributeSpec {
    pub name: Arc<str>,
    pub columns: Range<usize>,
    pub layout: Layout,
    pub owned: bool,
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
pub(super) fn runs(
    layout: Layout,
    rows: usize,
    width: usize,
    some: Range<usize>,
) -> impl Iterator<Item = Range<usize>> {
    let (lines, step) = if layout == Layout::ColumnMajor { (width, 1) } else { (1, width) };
    (0..lines).map(move |line| line * rows + some.start * step..line * rows + some.end * step)
}
