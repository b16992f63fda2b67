//! Moving an attribute's arrays to and from the host, by way of a small dense buffer.

use std::ops::Range;

use super::PackedAdam;
use super::held::layout::{Layout, runs};
use super::held::storage::{HeldAttribute, SplatArray};
use super::held::strided::{RowCopy, Strided, run_copies};
use crate::check;
use crate::dtype::DType;
use crate::error::{Checked, Result, named, named_async};
use crate::plan::span::{overlap, pieces};
use crate::runtime::{Buffer, Placement, blocking};

/// Elements in the dense buffer, where the device allows as many.
const STAGE: usize = 1 << 22;

impl HeldAttribute {
    /// The pieces of `rows`, and for each the copy from that piece of `array` to one dense buffer in `layout`. The pieces
    /// count from the start of `rows`.
    fn staged(
        &self,
        array: SplatArray,
        rows: &Range<usize>,
        layout: Layout,
    ) -> Checked<Vec<(Range<usize>, RowCopy)>> {
        self.check_has(array)?;
        let device = self.device();
        let width = self.width(array);
        let most = STAGE.min(device.limits().max_piece()) / width;
        let stage =
            Buffer::allocate(device, DType::F32, most.min(rows.len()) * width, Placement::Caller)?;
        let mut copies = Vec::new();
        for row_range in &self.row_ranges {
            let own = overlap(&row_range.rows, rows);
            for piece in pieces(own.len(), most) {
                let start = own.start + piece.start;
                let count = piece.len();
                let dense = Strided::new(stage.view(0..count * width), layout, count, width, 1);
                let held = self.view(array, row_range).at(start - row_range.rows.start, 0);
                let piece = start - rows.start..start - rows.start + count;
                copies.push((piece, RowCopy::whole(dense, held, count, width)));
            }
        }
        Ok(copies)
    }

    /// `rows` of an array, as a dense table in `layout`.
    pub async fn read(
        &self,
        array: SplatArray,
        rows: Range<usize>,
        layout: Layout,
    ) -> Checked<Vec<f32>> {
        let copies = self.staged(array, &rows, layout)?;
        let mut values = vec![0.0; rows.len() * self.width(array)];
        for (piece, copy) in copies {
            run_copies(self.device(), std::slice::from_ref(&copy))?;
            let staged = copy.to.buffer.to_vec().await?;
            runs(layout, rows.len(), copy.width, piece).fold(0, |next, run| {
                values[run.clone()].copy_from_slice(&staged[next..next + run.len()]);
                next + run.len()
            });
        }
        Ok(values)
    }

    /// The reverse of [`read`](Self::read).
    pub fn write(
        &self,
        array: SplatArray,
        rows: Range<usize>,
        layout: Layout,
        values: &[f32],
    ) -> Checked {
        self.staged(array, &rows, layout)?.into_iter().try_for_each(|(piece, mut copy)| {
            let runs = runs(layout, rows.len(), copy.width, piece);
            copy.to.buffer.copy_from(&runs.map(|run| &values[run]).collect::<Vec<_>>().concat())?;
            std::mem::swap(&mut copy.to, &mut copy.from);
            run_copies(self.device(), &[copy])
        })
    }

    pub async fn read_all(&self, array: SplatArray, rows: usize) -> Checked<Vec<f32>> {
        self.read(array, 0..rows, self.spec.dense()).await
    }

    pub fn write_all(&self, array: SplatArray, rows: usize, values: &[f32]) -> Checked {
        self.write(array, 0..rows, self.spec.dense(), values)
    }
}

impl PackedAdam {
    /// Waits for the device, and returns an attribute's `"weights"`, `"exp_avg"` or `"exp_avg_sq"`, in
    /// the attribute's order with no padding. With a second moment for each row, `"exp_avg_sq"` has one column.
    pub fn read(&self, attribute: &str, array: &str) -> Result<Vec<f32>> {
        blocking("read", self.read_async(attribute, array))
    }

    /// The [async form](crate#async) of [`read`](Self::read).
    pub async fn read_async(&self, attribute: &str, array: &str) -> Result<Vec<f32>> {
        let read = async {
            self.attribute(attribute)?.read_all(SplatArray::named(array)?, self.rows).await
        };
        named_async("read", read).await
    }

    /// Replaces one of an attribute's arrays. See [`read`](Self::read).
    pub fn write(&mut self, attribute: &str, array: &str, values: &[f32]) -> Result<()> {
        named("write", || {
            let stored = self.attribute(attribute)?;
            let array = SplatArray::named(array)?;
            check::length(
                "the slice",
                values.len(),
                format_args!("{attribute:?}"),
                self.rows * stored.width(array),
            )?;
            stored.write_all(array, self.rows, values)
        })
    }
}
