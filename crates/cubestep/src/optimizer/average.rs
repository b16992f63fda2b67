//! The exponential average of the weights.

use super::Optimizer;
use super::store::Part;
use crate::check;
use crate::checkpoint::Holder;
use crate::error::{Checked, ErrorKind, Result, named};
use crate::ops::{Replacement, replace};
use crate::plan::state::Role;
use crate::runtime::{Buffer, Placement, launch, operand};

/// The weights of each part whose average is swapped in, by the part's index.
pub(super) type SetAside = Vec<(usize, Buffer)>;

impl Optimizer {
    /// Makes a group keep an exponential average of its weights, or changes the `decay` of that average.
    ///
    /// Each step of a tensor sets `average = decay * average + (1 - decay) * weights`, in the pass that updates the
    /// weights. The tensor's first step sets the average to the weights. The average is f32, and is the array
    /// `"average_weights"`. A group can start to keep an average only while it has no tensors.
    ///
    /// ```
    /// use cubestep::{Buffer, Device, Optimizer, Options, Parameter, Sgd};
    /// let device = Device::best()?;
    /// let mut optimizer = Optimizer::new(&device, Sgd::new().lr(1.0), Options::new())?;
    /// optimizer.set_average(Optimizer::DEFAULT_GROUP, 0.75)?;
    /// optimizer.add([Parameter::zeros("w", 1)])?;
    /// let grad = Buffer::filled(&device, 1, -4.0f32)?;
    /// optimizer.step([&grad])?;
    /// optimizer.step([&grad])?;
    ///
    /// optimizer.swap_in_average()?;
    /// assert_eq!(optimizer.weights("w")?.read::<f32>()?, [5.0]);
    /// optimizer.swap_out_average()?;
    /// assert_eq!(optimizer.weights("w")?.read::<f32>()?, [8.0]);
    /// # Ok::<(), cubestep::Error>(())
    /// ```
    pub fn set_average(&mut self, group: &str, decay: f64) -> Result<()> {
        named("set_average", || {
            let index = self.groups.index_of(group)?;
            if self.groups.list[index].average.is_none() {
                self.check_no_tensors(group, "an average")?;
            }
            self.change_group(index, |group| group.with_average(decay))
        })
    }

    /// The decay of a group's average, if the group keeps an average.
    pub fn average_decay(&self, group: &str) -> Result<Option<f64>> {
        named("average_decay", || Ok(self.groups.list[self.groups.index_of(group)?].average))
    }

    /// Sets the weights aside, and puts their averages in their place, for evaluation. It does not wait for the device.
    ///
    /// A tensor that has no average, or has not yet had a step, keeps its weights. Until
    /// [`swap_out_average`](Self::swap_out_average), the optimizer holds a copy of the weights, and refuses to step,
    /// save, load or write. It cannot reach lent weights: use [`write_average`](Self::write_average) for those.
    pub fn swap_in_average(&mut self) -> Result<()> {
        named("swap_in_average", || {
            self.check_not_swapped()?;
            let parts = self.parts().iter().enumerate();
            let parts: Vec<_> = parts
                .filter_map(|(index, part)| Some((index, part, self.average_of(part)?)))
                .collect();
            check::present("a tensor with an average", parts.first())?;
            let copies = parts.iter().map(|&(index, part, _)| {
                let is_kept = (part.holder != Holder::Lent).then_some(());
                check::present(
                    format_args!("a buffer for the lent tensor {:?}", part.name),
                    is_kept,
                )?;
                Ok((
                    index,
                    Buffer::allocate(
                        self.device(),
                        part.weights.dtype(),
                        part.weights.len(),
                        Placement::Caller,
                    )?,
                ))
            });
            let copies = copies.collect::<Checked<SetAside>>()?;
            let launches = parts.iter().zip(&copies).flat_map(|((_, part, average), (_, copy))| {
                // SAFETY: the copy is new, and is as the weights are. The average has their length, and its own slab.
                unsafe {
                    [
                        replace(copy, &part.weights, Replacement::Copy),
                        replace(&part.weights, average, Replacement::Average),
                    ]
                }
            });
            launch::run(self.device(), &launches.collect::<Vec<_>>())?;
            self.set_aside = Some(copies);
            Ok(())
        })
    }

    /// Puts back the weights that [`swap_in_average`](Self::swap_in_average) set aside, with the same bits.
    pub fn swap_out_average(&mut self) -> Result<()> {
        named("swap_out_average", || {
            let copies = check::present("an average that is swapped in", self.set_aside.as_ref())?;
            let launches = copies.iter().map(|(part, copy)| {
                // SAFETY: the copy was allocated for these weights.
                unsafe { replace(&self.parts()[*part].weights, copy, Replacement::Copy) }
            });
            launch::run(self.device(), &launches.collect::<Vec<_>>())?;
            self.set_aside = None;
            Ok(())
        })
    }

    /// Writes the nearest numbers to a tensor's average into `out`, which may be f32, f16 or bf16. It does not wait
    /// for the device. Before the tensor's first step it leaves `out` as it is, so give it a copy of the weights.
    pub fn write_average(&self, tensor: &str, out: &Buffer) -> Result<()> {
        named("write_average", || {
            let parts = self.store.parts.of_tensor(self.store.parts.index_of(tensor)?);
            let (first, end) = (parts[0].range.start, parts[parts.len() - 1].range.end);
            operand::floats("out", out, self.device())?;
            check::length("out", out.len(), format_args!("{tensor:?}"), end - first)?;
            self.store.parts.written.avoid("out", out)?;
            let pairs = parts.iter().map(|part| {
                let average = check::present(
                    format_args!("an average of {tensor:?}"),
                    self.average_of(part),
                )?;
                Ok((out.view(part.range.start - first..part.range.end - first), average))
            });
            let pairs = pairs.collect::<Checked<Vec<_>>>()?;
            // SAFETY: each pair has its part's length, and `out` lies in none of the optimizer's state.
            let launches = pairs
                .iter()
                .map(|(out, average)| unsafe { replace(out, average, Replacement::Average) });
            launch::run(self.device(), &launches.collect::<Vec<_>>())
        })
    }

    fn average_of(&self, part: &Part) -> Option<Buffer> {
        let slab = &self.store.parts.slabs[part.slab];
        let array = slab.specs.iter().position(|spec| spec.role == Role::Average)?;
        Some(slab.view(array, &part.offsets, part.range.len()))
    }

    /// Refuses a call that would take the averages for the weights.
    pub(super) fn check_not_swapped(&self) -> Checked {
        self.set_aside.as_ref().map_or(Ok(()), |_| {
            let second = "an average that is swapped in; call `swap_out_average` first".into();
            Err(ErrorKind::Combination { first: "this call".into(), second })
        })
    }
}
