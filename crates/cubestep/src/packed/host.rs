//! Moving an attribute's arrays to and from the host, by way of a small dense buffer.

use std::ops::Range;

use super::PackedAdam;
use super::layout::{Layout, runs};
use super::storage::{HeldAttribute, SplatArray};
use super::strided::{RowCopy, Strided, run_copies};
use crate::check;
use crate::dtype::DType;
use crate::error::{Checked, Result, named};
use crate::plan::span::{overlap, pieces};
use crate::runtime::{Buffer, Placement};

/// Elements in the dense buffer, where the device allows as many.
const STAGE: usize = 1 << 22;

impl HeldAttribute {
    /// Calls `transfer` for pieces of `rows`. `transfer` gets the copy from the piece of `array` to a dense buffer
    /// in `layout`, and the ranges that the piece takes in a dense table of `rows` alone.
    fn in_pieces(
        &self,
        array: SplatArray,
        rows: Range<usize>,
        layout: Layout,
        mut transfer: impl FnMut(RowCopy, &mut dyn Iterator<Item = Range<usize>>) -> Checked,
    ) -> Checked {
        let (device, width) = (self.device(), self.spec.width());
        let most = STAGE.min(device.limits().max_piece()) / width;
        let stage =
            Buffer::allocate(device, DType::F32, most.min(rows.len()) * width, Placement::Caller)?;
        for row_range in &self.row_ranges {
            let own = overlap(&row_range.rows, &rows);
            for piece in pieces(own.len(), most) {
                let (start, count) = (own.start + piece.start, piece.len());
                let dense = Strided::new(stage.view(0..count * width), layout, count, width, 1);
                let copy = RowCopy::whole(
                    dense,
                    array.of(row_range).at(start - row_range.rows.start, 0),
                    count,
                    width,
                );
                transfer(
                    copy,
                    &mut runs(
                        layout,
                        rows.len(),
                        width,
                        start - rows.start..start - rows.start + count,
                    ),
                )?;
            }
        }
        Ok(())
    }

    /// `rows` of an array, as a dense table in `layout`.
    pub fn read(&self, array: SplatArray, rows: Range<usize>, layout: Layout) -> Checked<Vec<f32>> {
        let mut values = vec![0.0; rows.len() * self.spec.width()];
        self.in_pieces(array, rows, layout, |copy, runs| {
            run_copies(self.device(), std::slice::from_ref(&copy))?;
            let staged = copy.to.buffer.to_vec()?;
            runs.fold(0, |next, run| {
                values[run.clone()].copy_from_slice(&staged[next..next + run.len()]);
                next + run.len()
            });
            Ok(())
        })?;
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
        self.in_pieces(array, rows, layout, |mut copy, runs| {
            copy.to.buffer.copy_from(&runs.map(|run| &values[run]).collect::<Vec<_>>().concat())?;
            std::mem::swap(&mut copy.to, &mut copy.from);
            run_copies(self.device(), &[copy])
        })
    }

    pub fn read_all(&self, array: SplatArray, rows: usize) -> Checked<Vec<f32>> {
        self.read(array, 0..rows, self.spec.dense())
    }

    pub fn write_all(&self, array: SplatArray, rows: usize, values: &[f32]) -> Checked {
        self.write(array, 0..rows, self.spec.dense(), values)
    }
}

impl PackedAdam {
    /// Waits for the device, and returns an attribute's `"weights"`, `"exp_avg"` or `"exp_avg_sq"`, in
    /// the attribute's order with no padding.
    pub fn read(&self, attribute: &str, array: &str) -> Result<Vec<f32>> {
        named("read", || self.attribute(attribute)?.read_all(SplatArray::named(array)?, self.rows))
    }

    /// Replaces one of an attribute's arrays. See [`read`](Self::read).
    pub fn write(&mut self, attribute: &str, array: &str, values: &[f32]) -> Result<()> {
        named("write", || {
            let stored = self.attribute(attribute)?;
            check::length(
                "the slice",
                values.len(),
                format_args!("{attribute:?}"),
                self.rows * stored.spec.width(),
            )?;
            stored.write_all(SplatArray::named(array)?, self.rows, values)
        })
    }
}
