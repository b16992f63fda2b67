//! Reading and writing a tensor's arrays and step count from the host.

use std::ops::{Range, RangeBounds};

use super::Optimizer;
use super::parameter::{Holder, Tensor};
use crate::checkpoint::WEIGHTS;
use crate::error::{Checked, Result, named};
use crate::{Buffer, check};

impl Optimizer {
    /// Waits for the device, and returns `range` of one of a tensor's arrays.
    ///
    /// `array` is `"weights"` or the name of a state array, such as `"exp_avg"`. `range` counts from
    /// the start of the whole tensor, also in a shard, and `..` is all that this optimizer holds.
    pub fn read(
        &self,
        tensor: &str,
        array: &str,
        range: impl RangeBounds<usize>,
    ) -> Result<Vec<f32>> {
        named("read", || self.read_array(self.tensor(tensor)?, array, range))
    }

    /// Replaces elements of one of a tensor's arrays, from `start` on. See [`read`](Self::read).
    pub fn write(&mut self, tensor: &str, array: &str, start: usize, values: &[f32]) -> Result<()> {
        named("write", || self.write_array(self.tensor(tensor)?, array, start, values))
    }

    /// Waits for the device, and returns the number of steps that a tensor has taken.
    pub fn step_count(&self, tensor: &str) -> Result<u32> {
        named("step_count", || {
            let part = &self.parts()[self.tensor(tensor)?.parts.start];
            Ok(self.banks[part.bank].steps.view(part.index..part.index + 1).to_vec()?[0])
        })
    }

    /// Sets the number of steps that a tensor has taken, which its bias corrections follow.
    pub fn set_step_count(&mut self, tensor: &str, count: u32) -> Result<()> {
        named("set_step_count", || self.write_step_count(self.tensor(tensor)?, count))
    }

    pub(super) fn write_step_count(&self, tensor: &Tensor, count: u32) -> Checked {
        self.parts()[tensor.parts.clone()].iter().try_for_each(|part| {
            self.banks[part.bank].steps.view(part.index..part.index + 1).copy_from(&[count])
        })
    }

    pub(super) fn read_array(
        &self,
        tensor: &Tensor,
        array: &str,
        range: impl RangeBounds<usize>,
    ) -> Checked<Vec<f32>> {
        let views = self.views(tensor, array, range)?;
        let mut values = vec![0.0; views.last().map_or(0, |(_, place)| place.end)];
        for (view, place) in views {
            view.copy_to(&mut values[place])?;
        }
        Ok(values)
    }

    pub(super) fn write_array(
        &self,
        tensor: &Tensor,
        array: &str,
        start: usize,
        values: &[f32],
    ) -> Checked {
        let views = self.views(tensor, array, start..start.saturating_add(values.len()))?;
        views.into_iter().try_for_each(|(view, place)| view.copy_from(&values[place]))
    }

    /// The buffers that hold `range` of an array, each with its place in that range.
    fn views(
        &self,
        tensor: &Tensor,
        array: &str,
        range: impl RangeBounds<usize>,
    ) -> Checked<Vec<(Buffer, Range<usize>)>> {
        let name = &tensor.name;
        let state = self.groups[tensor.group].state.iter().position(|&state| state == array);
        if array != WEIGHTS || tensor.holder == Holder::Caller {
            check::present(format_args!("array {array:?} of {name:?}"), state)?;
        }
        let range = check::range(format_args!("{name:?}"), range, tensor.range.clone())?;
        let views = self.parts()[tensor.parts.clone()].iter().filter_map(|part| {
            let (start, end) = (range.start.max(part.range.start), range.end.min(part.range.end));
            (start < end).then(|| {
                let of_state =
                    |index: usize| self.banks[part.bank].state[index].view(part.state_range());
                let whole = state.map_or_else(|| part.weights.clone(), of_state);
                let view = whole.view(start - part.range.start..end - part.range.start);
                (view, start - range.start..end - range.start)
            })
        });
        Ok(views.collect())
    }
}
