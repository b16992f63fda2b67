//! The clocks of the averages, which note what an average owes for steps that were not given its lent weights.

use cubestep_kernels::step::layout::{clock, factor};
use cubestep_kernels::tile::master::Master;

use super::parts::Part;
use super::tensors::Store;
use crate::checkpoint::ClockRecord;
use crate::error::Checked;
use crate::ops::{HeldAverage, pay_debt};
use crate::runtime::Buffer;
use crate::tensor::Holder;
use crate::tensor::state::Role;

fn record_of(words: &[u32]) -> ClockRecord {
    ClockRecord {
        steps: words[clock::STEPS],
        owed: f32::from_bits(words[clock::BEFORE_RUN]),
        idle_steps: words[clock::RUN_LEN],
        rate: f32::from_bits(words[clock::RATE]),
    }
}

fn set_debt(average: &HeldAverage, owed: f32) -> Checked {
    average.clock.view(clock::BEFORE_RUN..clock::RUN_LEN + 1).copy_from(&[owed.to_bits(), 0])
}

impl Store {
    /// A part's piece of the array with `role`, if it has such an array.
    fn array_of(&self, part: &Part, role: Role) -> Option<Buffer> {
        let slab = &self.parts.slabs[part.slab];
        let array = slab.specs.iter().position(|spec| spec.role == role)?;
        Some(slab.view(array, &part.offsets, part.range.len()))
    }

    pub fn average_of(&self, part: &Part) -> Option<HeldAverage> {
        let slab = &self.parts.slabs[part.slab];
        Some(HeldAverage {
            numbers: self.array_of(part, Role::Average)?,
            clock: slab.factors_of(&part.offsets, factor::CLOCK..factor::CLOCK + clock::COUNT),
            master: self.array_of(part, Role::Master),
            master_kind: slab.format.master,
            dtype: part.weights.dtype(),
        })
    }

    /// The clock of a tensor's average, if the tensor has an average.
    pub async fn clock(&self, tensor: usize) -> Checked<Option<ClockRecord>> {
        let Some(average) = self.average_of(&self.parts.of_tensor(tensor)[0]) else {
            return Ok(None);
        };
        Ok(Some(record_of(&average.clock.to_vec().await?)))
    }

    /// Every tensor's [`clock`](Self::clock), with one copy for each slab.
    pub async fn clocks(&self) -> Checked<Vec<Option<ClockRecord>>> {
        let mut of_slabs = Vec::new();
        for slab in &self.parts.slabs {
            let has_average = slab.format.average;
            of_slabs.push(if has_average { slab.factors.to_vec().await? } else { Vec::new() });
        }
        let clocks = (0..self.tensors.len()).map(|tensor| {
            let part = &self.parts.of_tensor(tensor)[0];
            let first = self.average_of(part)?.clock.offset();
            Some(record_of(&of_slabs[part.slab][first..]))
        });
        Ok(clocks.collect())
    }

    /// Sets the clock of a tensor's average, if the tensor has an average.
    pub fn set_clock(&self, tensor: usize, record: ClockRecord) -> Checked {
        let mut words = [0; clock::COUNT];
        words[clock::STEPS] = record.steps;
        words[clock::BEFORE_RUN] = record.owed.to_bits();
        words[clock::RUN_LEN] = record.idle_steps;
        words[clock::RATE] = record.rate.to_bits();
        let mut averages =
            self.parts.of_tensor(tensor).iter().filter_map(|part| self.average_of(part));
        averages.try_for_each(|average| average.clock.copy_from(&words))
    }

    /// Makes every average owe the whole of its weights, and so equal them. The weights have been replaced, so any
    /// remainders are not theirs.
    pub fn owe_all(&self) -> Checked {
        let mut averages = self.parts.list.iter().filter_map(|part| self.average_of(part));
        averages.try_for_each(|average| {
            let remainders =
                average.master.as_ref().filter(|_| average.master_kind != Master::Copy);
            remainders.map_or(Ok(()), Buffer::clear)?;
            set_debt(&average, 1.0)
        })
    }

    /// Moves a tensor's average by all that it owes, so that its array can be used as it stands. The
    /// weights of a lent tensor are out of reach, so its debt is forgiven.
    pub fn settle_average(&self, tensor: usize) -> Checked {
        for part in self.parts.of_tensor(tensor) {
            let Some(average) = self.average_of(part) else { continue };
            if part.holder != Holder::Lent {
                // SAFETY: an average has the length of its weights, and an allocation apart.
                unsafe { pay_debt(&average, &part.weights) }?;
            }
            set_debt(&average, 0.0)?;
        }
        Ok(())
    }
}
