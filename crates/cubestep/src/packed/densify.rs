//! Changing the set of splats, and resetting moments.

use std::ops::{Range, RangeBounds};

use super::storage::{HeldAttribute, SplatArray};
use super::strided::{RowCopy, Strided, run_copies};
use super::{MAX_ROWS, PackedAdam};
use crate::check;
use crate::dtype::DType;
use crate::error::{Checked, Result, named};
use crate::plan::span::overlap;
use crate::runtime::{Buffer, Placement, operand};

/// Some rows of the scene that [`PackedAdam::densify`] makes. A buffer holds u32 numbers of old rows, in
/// any order and as often as needed.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Rows<'a> {
    /// All the old rows, with their moments.
    All,
    /// These old rows, with their moments: the rows to keep, or clones that inherit their parent's moments.
    Keep(&'a Buffer),
    /// Clones of these old rows, with moments of zero.
    Spawn(&'a Buffer),
    /// This many rows of zeros.
    Zeros(usize),
}

impl Rows<'_> {
    fn numbers(&self) -> Option<&Buffer> {
        match self {
            Self::Keep(numbers) | Self::Spawn(numbers) => Some(numbers),
            Self::All | Self::Zeros(_) => None,
        }
    }

    fn copied(&self) -> &'static [SplatArray] {
        match self {
            Self::All | Self::Keep(_) => &SplatArray::ALL,
            Self::Spawn(_) => &[SplatArray::Weights],
            Self::Zeros(_) => &[],
        }
    }
}

impl PackedAdam {
    /// Replaces the scene by `runs`, one after another: it prunes, reorders, clones and appends.
    ///
    /// The weights and the moments are copied on the device, to new buffers in the same layouts, which
    /// [`weights`](Self::weights) and [`moments`](Self::moments) then return. The old buffers are not written. The
    /// call waits for the device, to check the row numbers first.
    pub fn densify(&mut self, runs: &[Rows]) -> Result<()> {
        named("densify", || {
            let (mut places, mut rows) = (Vec::new(), 0usize);
            for run in runs {
                let count = self.check_run(run)?;
                check::at_most(
                    "the number of rows",
                    rows.saturating_add(count) as u64,
                    MAX_ROWS as u64,
                )?;
                places.push((run, rows..rows + count));
                rows += count;
            }
            let (mut attributes, mut copies) = (Vec::new(), Vec::new());
            for old in &self.attributes {
                let new = HeldAttribute::new(&self.device, old.spec.clone(), rows, None, None)?;
                places
                    .iter()
                    .for_each(|(run, place)| add_copies(&mut copies, old, &new, run, place));
                attributes.push(new);
            }
            run_copies(&self.device, &copies)?;
            self.replace_scene(rows, attributes)
        })
    }

    /// The number of rows in `run`.
    fn check_run(&self, run: &Rows) -> Checked<usize> {
        let numbers = match *run {
            Rows::All => return Ok(self.rows),
            Rows::Zeros(count) => return Ok(count),
            Rows::Keep(numbers) | Rows::Spawn(numbers) => numbers,
        };
        operand::typed("the list of rows", numbers, &self.device, DType::U32)?;
        let values = numbers.to_vec::<u32>()?;
        if let Some(index) = values.iter().position(|&number| number as usize >= self.rows) {
            let (name, expected) =
                (format_args!("item {index} of the list of rows"), format!("below {}", self.rows));
            check::setting(name, values[index].into(), false, &expected)?;
        }
        Ok(values.len())
    }

    /// Sets the moments of some columns to zero, as a reset of the opacities needs.
    pub fn reset_moments(&mut self, columns: impl RangeBounds<usize>) -> Result<()> {
        named("reset_moments", || {
            let columns = check::range("the columns", columns, 0..self.columns.len())?;
            let zero = Strided {
                buffer: Buffer::upload(&self.device, &[0.0f32], Placement::Temporary)?,
                origin: 0,
                row_stride: 0,
                column_stride: 0,
            };
            let mut copies = Vec::new();
            for attribute in &self.attributes {
                let (own, first) =
                    (overlap(&attribute.spec.columns, &columns), attribute.spec.columns.start);
                for row_range in &attribute.row_ranges {
                    copies.extend([SplatArray::ExpAvg, SplatArray::ExpAvgSq].map(|array| {
                        let to = array.of(row_range).at(0, own.start - first);
                        RowCopy::whole(to, zero.clone(), row_range.rows.len(), own.len())
                    }));
                }
            }
            run_copies(&self.device, &copies)
        })
    }
}

/// The copies that fill the rows `place` of `new` with `run`.
fn add_copies(
    copies: &mut Vec<RowCopy>,
    old: &HeldAttribute,
    new: &HeldAttribute,
    run: &Rows,
    place: &Range<usize>,
) {
    for target in &new.row_ranges {
        let rows = overlap(&target.rows, place);
        for source in old.row_ranges.iter().filter(|_| !rows.is_empty()) {
            copies.extend(run.copied().iter().map(|array| RowCopy {
                to: array.of(target).at(rows.start - target.rows.start, 0),
                rows: rows.len(),
                width: old.spec.width(),
                from: array.of(source),
                numbers: source.rows.clone(),
                picks: run.numbers().cloned(),
                first: rows.start - place.start,
            }));
        }
    }
}
