//! Reading and writing a tensor's arrays and step count from the host.

use std::ops::{Range, RangeBounds};

use super::Optimizer;
use super::parameter::{Holder, Tensor};
use super::parts::Part;
use super::stored::Stored;
use crate::checkpoint::{MASTER, WEIGHTS};
use crate::error::{Checked, Result, named};
use crate::plan::overlap;
use crate::{Buffer, check};

impl Optimizer {
    /// Waits for the device, and returns `range` of one of a tensor's arrays.
    ///
    /// `array` is `"weights"` or the name of a state array, such as `"exp_avg"`. `range` counts from
    /// the start of the whole tensor, also in a shard, and `..` is all that this optimizer holds.
    /// The numbers are f32 however they are held, and weights that have a master copy are read from it.
    /// The master copy of lent weights is `"master_weights"`.
    pub fn read(
        &self,
        tensor: &str,
        array: &str,
        range: impl RangeBounds<usize>,
    ) -> Result<Vec<f32>> {
        named("read", || self.read_array(self.tensor(tensor)?, array, range))
    }

    /// Replaces elements of one of a tensor's arrays, from `start` on. See [`read`](Self::read).
    /// An array that is not f32 takes the nearest numbers that it can hold.
    pub fn write(&mut self, tensor: &str, array: &str, start: usize, values: &[f32]) -> Result<()> {
        named("write", || self.write_array(self.tensor(tensor)?, array, start, values))
    }

    /// Waits for the device, and returns the number of steps that a tensor has taken.
    pub fn step_count(&self, tensor: &str) -> Result<u32> {
        named("step_count", || {
            Ok(self.steps_of(&self.parts_of(self.tensor(tensor)?)[0]).to_vec()?[0])
        })
    }

    /// Sets the number of steps that a tensor has taken, which its bias corrections follow.
    pub fn set_step_count(&mut self, tensor: &str, count: u32) -> Result<()> {
        named("set_step_count", || self.write_step_count(self.tensor(tensor)?, count))
    }

    pub(super) fn write_step_count(&self, tensor: &Tensor, count: u32) -> Checked {
        self.parts_of(tensor).iter().try_for_each(|part| self.steps_of(part).copy_from(&[count]))
    }

    fn steps_of(&self, part: &Part) -> Buffer {
        self.banks[part.bank].steps.view(part.seat.index..part.seat.index + 1)
    }

    pub(super) fn master_of(&self, part: &Part) -> Option<Buffer> {
        self.banks[part.bank].master(&part.seat, part.range.len())
    }

    pub(super) fn read_array(
        &self,
        tensor: &Tensor,
        array: &str,
        range: impl RangeBounds<usize>,
    ) -> Checked<Vec<f32>> {
        let mut values = Vec::new();
        for (stored, range) in self.pieces(tensor, array, range)? {
            values.extend(stored.read(range)?);
        }
        Ok(values)
    }

    pub(super) fn write_array(
        &self,
        tensor: &Tensor,
        array: &str,
        start: usize,
        mut values: &[f32],
    ) -> Checked {
        for (stored, range) in
            self.pieces(tensor, array, start..start.saturating_add(values.len()))?
        {
            stored.write(range.start, &values[..range.len()])?;
            values = &values[range.len()..];
        }
        Ok(())
    }

    /// What holds `range` of an array, in order, each with the range of it.
    fn pieces(
        &self,
        tensor: &Tensor,
        array: &str,
        range: impl RangeBounds<usize>,
    ) -> Checked<Vec<(Stored, Range<usize>)>> {
        let (name, lent) = (&tensor.name, tensor.holder == Holder::Caller);
        let state = self.groups[tensor.group].state.iter().position(|&state| state == array);
        let are_weights =
            array == WEIGHTS && !lent || array == MASTER && (!lent || tensor.encoding.master);
        if !are_weights {
            check::present(format_args!("array {array:?} of {name:?}"), state)?;
        }
        let range = check::range(format_args!("{name:?}"), range, tensor.range.clone())?;
        let pieces = self.parts_of(tensor).iter().filter_map(|part| {
            let own = Some(overlap(&range, &part.range)).filter(|own| !own.is_empty())?;
            let stored = match (state, self.master_of(part)) {
                (Some(array), _) => {
                    self.banks[part.bank].state(array, &part.seat, part.range.len())
                }
                (None, Some(master)) if lent => Stored::Plain(master),
                (None, master) => Stored::weights(part.weights.clone(), master),
            };
            Some((stored, own.start - part.range.start..own.end - part.range.start))
        });
        Ok(pieces.collect())
    }
}
