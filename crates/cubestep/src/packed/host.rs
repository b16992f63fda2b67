//! Moving an attribute's arrays to and from the host, by way of a small dense buffer.

use std::ops::Range;

use super::sheet::run_copies;
use super::sheet::{RowCopy, Sheet};
use super::storage::{Segment, Stored};
use super::{Layout, PackedAdam};
use crate::checkpoint::WEIGHTS;
use crate::error::{Checked, Result, named};
use crate::plan::overlap;
use crate::plan::pieces;
use crate::rules::MOMENTS;
use crate::{Buffer, DType, check};

/// Elements in the dense buffer, where the device allows as many.
const STAGE: usize = 1 << 22;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Array {
    Weights,
    ExpAvg,
    ExpAvgSq,
}

impl Array {
    pub const ALL: [Self; 3] = [Self::Weights, Self::ExpAvg, Self::ExpAvgSq];

    pub fn name(self) -> &'static str {
        match self {
            Self::Weights => WEIGHTS,
            Self::ExpAvg => MOMENTS[0],
            Self::ExpAvgSq => MOMENTS[1],
        }
    }

    fn named(name: &str) -> Checked<Self> {
        check::present(
            format_args!("array {name:?}"),
            Self::ALL.into_iter().find(|array| array.name() == name),
        )
    }

    pub fn of(self, segment: &Segment) -> Sheet {
        match self {
            Self::Weights => segment.weights.clone(),
            Self::ExpAvg => segment.pairs.clone(),
            Self::ExpAvgSq => segment.pairs.shifted(1),
        }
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

impl Stored {
    /// Calls `transfer` for pieces of `rows`. It gets a dense buffer in `layout`, the runs that the piece
    /// takes in a dense table of `rows` alone, and the piece's sheet of `array`.
    fn in_pieces(
        &self,
        array: Array,
        rows: Range<usize>,
        layout: Layout,
        mut transfer: impl FnMut(RowCopy, &mut dyn Iterator<Item = Range<usize>>) -> Checked,
    ) -> Checked {
        let (device, width) = (self.device(), self.shape.width());
        let most = STAGE.min(device.limits().max_piece()) / width;
        let stage = Buffer::allocate(device, DType::F32, most.min(rows.len()) * width)?;
        for segment in &self.segments {
            let own = overlap(&segment.rows, &rows);
            for piece in pieces(own.len(), most) {
                let (start, count) = (own.start + piece.start, piece.len());
                let dense = Sheet::new(stage.view(0..count * width), layout, count, width, 1);
                let copy = RowCopy::whole(
                    dense,
                    array.of(segment).at(start - segment.rows.start, 0),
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
    pub fn read(&self, array: Array, rows: Range<usize>, layout: Layout) -> Checked<Vec<f32>> {
        let mut values = vec![0.0; rows.len() * self.shape.width()];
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
        array: Array,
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

    pub fn read_all(&self, array: Array, rows: usize) -> Checked<Vec<f32>> {
        self.read(array, 0..rows, self.shape.dense())
    }

    pub fn write_all(&self, array: Array, rows: usize, values: &[f32]) -> Checked {
        self.write(array, 0..rows, self.shape.dense(), values)
    }
}

impl PackedAdam {
    /// Waits for the device, and returns an attribute's `"weights"`, `"exp_avg"` or `"exp_avg_sq"`, in
    /// the attribute's order with no padding.
    pub fn read(&self, attribute: &str, array: &str) -> Result<Vec<f32>> {
        named("read", || self.attribute(attribute)?.read_all(Array::named(array)?, self.rows))
    }

    /// Replaces one of an attribute's arrays. See [`read`](Self::read).
    pub fn write(&mut self, attribute: &str, array: &str, values: &[f32]) -> Result<()> {
        named("write", || {
            let stored = self.attribute(attribute)?;
            check::length(
                "the slice",
                values.len(),
                format_args!("{attribute:?}"),
                self.rows * stored.shape.width(),
            )?;
            stored.write_all(Array::named(array)?, self.rows, values)
        })
    }
}
