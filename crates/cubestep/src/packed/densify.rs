//! Changing the set of splats.

use std::ops::Range;

use crc32fast::Hasher;

use super::held::storage::{HeldAttribute, SplatArray};
use super::held::strided::{RowCopy, run_copies};
use super::{MAX_ROWS, PackedAdam};
use crate::check;
use crate::dtype::DType;
use crate::error::{Checked, Result, named, named_async};
use crate::plan::span::overlap;
use crate::runtime::{Buffer, blocking, operand};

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
    /// [`weights`](Self::weights) and [`moments`](Self::moments) then return. The old buffers are not written.
    ///
    /// If a run has row numbers, the call waits for the device, to check them first.
    /// [`densify_assuming_in_range`](Self::densify_assuming_in_range) never waits.
    pub fn densify(&mut self, runs: &[Rows]) -> Result<()> {
        match runs.iter().any(|run| run.numbers().is_some()) {
            true => blocking("densify", self.densify_async(runs)),
            false => self.densify_assuming_in_range(runs),
        }
    }

    /// The [async form](crate#async) of [`densify`](Self::densify).
    pub async fn densify_async(&mut self, runs: &[Rows<'_>]) -> Result<()> {
        named_async("densify", async {
            self.check_can_densify()?;
            let mut checksum = Hasher::new();
            for run in runs {
                checksum.update(bytemuck::cast_slice(&self.checked_numbers(run).await?));
            }
            self.rebuild(runs, checksum)
        })
        .await
    }

    /// [`densify`](Self::densify), which neither reads nor waits. **A row number that is out of range gives a row of
    /// zeros, with no error.**
    pub fn densify_assuming_in_range(&mut self, runs: &[Rows]) -> Result<()> {
        named("densify", || {
            self.check_can_densify()?;
            self.rebuild(runs, Hasher::new())
        })
    }

    fn check_can_densify(&self) -> Checked {
        self.check_no_unfinished_load()?;
        self.check_not_capturing("a densification", "the new scene would not be filled")
    }

    /// Replaces the scene by `runs`. `checksum` has taken in the row numbers, if the host has read
    /// them.
    fn rebuild(&mut self, runs: &[Rows], mut checksum: Hasher) -> Checked {
        let mut places = Vec::new();
        let mut rows = 0usize;
        for run in runs {
            let count = self.count_of(run)?;
            let total = (rows as u64).saturating_add(count as u64);
            check::at_most("the number of rows", total, MAX_ROWS as u64)?;
            places.push((run, rows..rows + count));
            rows += count;
            checksum.update(&total.to_le_bytes());
        }
        let mut attributes = Vec::new();
        let mut copies = Vec::new();
        for old in &self.attributes {
            let new = HeldAttribute::new(&self.device, old.spec.moved(), rows, None, None)?;
            for (run, place) in &places {
                add_copies(&mut copies, old, &new, run, place);
            }
            attributes.push(new);
        }
        run_copies(&self.device, &copies)?;
        self.replace_scene(rows, attributes)?;

        if !matches!(runs, [Rows::All]) {
            // A checksum, unlike a random number, gives equal runs equal checkpoints.
            checksum.update(&self.order.unwrap_or(0).to_le_bytes());
            checksum.update(&self.steps.to_le_bytes());
            self.order = Some(checksum.finalize());
        }
        Ok(())
    }

    /// The number of rows in `run`.
    fn count_of(&self, run: &Rows) -> Checked<usize> {
        match *run {
            Rows::All => Ok(self.rows),
            Rows::Zeros(count) => Ok(count),
            Rows::Keep(numbers) | Rows::Spawn(numbers) => {
                operand::typed("the list of rows", numbers, &self.device, DType::U32)
                    .map(|()| numbers.len())
            }
        }
    }

    /// Reads the row numbers of `run`, if it has any, and checks them.
    async fn checked_numbers(&self, run: &Rows<'_>) -> Checked<Vec<u32>> {
        self.count_of(run)?;
        let Some(numbers) = run.numbers() else { return Ok(Vec::new()) };
        let values = numbers.to_vec::<u32>().await?;
        if let Some(index) = values.iter().position(|&number| number as usize >= self.rows) {
            let name = format_args!("item {index} of the list of rows");
            let expected = format!("below {}", self.rows);
            check::setting(name, values[index].into(), false, &expected)?;
        }
        Ok(values)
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
            copies.extend(run.copied().iter().filter(|&&array| old.has(array)).map(|&array| {
                RowCopy {
                    to: new.view(array, target).at(rows.start - target.rows.start, 0),
                    rows: rows.len(),
                    width: old.width(array),
                    from: old.view(array, source),
                    numbers: source.rows.clone(),
                    picks: run.numbers().cloned(),
                    first: rows.start - place.start,
                }
            }));
        }
    }
}
