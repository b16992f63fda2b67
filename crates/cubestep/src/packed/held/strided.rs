//! Tables within buffers, and copies between them.

use std::ops::Range;

use cubestep_kernels::packed::strided::{RowNumbersLaunch, StridedLaunch, copy_rows};
use cubestep_kernels::tile::walk::TILE;

use super::layout::Layout;
use crate::error::Checked;
use crate::plan::limits::{Work, address_for};
use crate::runtime::launch::{self, Binding, Launch, call_kernel};
use crate::runtime::{Buffer, Device};

/// A table of f32. Whoever makes one sees to it that its rows and columns lie within `buffer`.
#[derive(Clone)]
pub(in crate::packed) struct Strided {
    pub buffer: Buffer,
    /// Within `buffer`.
    pub origin: usize,
    pub row_stride: usize,
    pub column_stride: usize,
}

impl Strided {
    /// `rows` rows of `width` items, each of which is `item` elements.
    pub fn new(buffer: Buffer, layout: Layout, rows: usize, width: usize, item: usize) -> Self {
        let (row_stride, column_stride) = match layout {
            Layout::ColumnMajor => (1, rows),
            Layout::RowMajor => (width, 1),
            Layout::Pitched(pitch) => (pitch, 1),
        };
        Self {
            buffer,
            origin: 0,
            row_stride: row_stride * item,
            column_stride: column_stride * item,
        }
    }

    /// The table from this row and column on.
    pub fn at(&self, row: usize, column: usize) -> Self {
        self.shifted(row * self.row_stride + column * self.column_stride)
    }

    pub fn shifted(&self, elements: usize) -> Self {
        Self { origin: self.origin + elements, ..self.clone() }
    }

    pub fn arg(&self) -> StridedLaunch {
        StridedLaunch::new(self.buffer.offset() + self.origin, self.row_stride, self.column_stride)
    }
}

/// Fills `rows` rows of `to`. Each picks a row by its number, and is left alone if `from` lacks that row.
pub(in crate::packed) struct RowCopy {
    pub to: Strided,
    pub rows: usize,
    pub width: usize,
    pub from: Strided,
    /// The numbers of the rows of `from`.
    pub numbers: Range<usize>,
    /// `picks[first..]` are the numbers that are picked. With no buffer, they are `first..`.
    pub picks: Option<Buffer>,
    pub first: usize,
}

impl RowCopy {
    /// A copy of all rows, in order.
    pub fn whole(to: Strided, from: Strided, rows: usize, width: usize) -> Self {
        Self { to, rows, width, from, numbers: 0..rows, picks: None, first: 0 }
    }

    /// The two views must not overlap, and `picks` must hold u32 for all rows.
    fn launch(&self) -> Launch<'_> {
        let limits = self.to.buffer.device().limits();
        let elements = self.rows * self.width;
        let buffers = || [&self.to.buffer, &self.from.buffer].into_iter().chain(&self.picks);
        let reach = Buffer::reach(buffers()).max(self.numbers.end);
        let shape = limits.shape(
            limits.vectors(false),
            Work::Rows,
            elements.div_ceil(TILE),
            elements,
            address_for(reach),
        );
        let bindings = [
            Binding::updates([&self.to.buffer]),
            Binding::reads([&self.from.buffer]),
            Binding::reads(&self.picks),
        ];
        let first = self.first + self.picks.as_ref().map_or(0, Buffer::offset);
        // SAFETY: both views lie within their buffers, and the kernel skips a number that `from` lacks.
        unsafe {
            Launch::new(shape, bindings, (), move |call, [to, from, picks], ()| {
                let rows = call.jobs(self.rows);
                call_kernel!(
                    call,
                    copy_rows::launch_unchecked,
                    to.slice(),
                    from.slice(),
                    RowNumbersLaunch::new(
                        picks.slots(),
                        first,
                        self.numbers.start,
                        self.numbers.end,
                    ),
                    self.to.arg(),
                    self.from.arg(),
                    rows,
                    self.width,
                    call.team,
                );
            })
        }
    }
}

pub(in crate::packed) fn run_copies(device: &Device, copies: &[RowCopy]) -> Checked {
    let copies = copies.iter().filter(|copy| copy.rows * copy.width > 0);
    launch::run(device, &copies.map(RowCopy::launch).collect::<Vec<_>>())
}
