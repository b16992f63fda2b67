//! The exponential average of the weights.

use std::collections::HashMap;

use super::Optimizer;
use super::step::Given;
use super::store::Part;
use crate::check;
use crate::dtype::DType;
use crate::error::{Checked, ErrorKind, Result, named};
use crate::ops::{AverageTarget, HeldAverage, copy_weights, mark_change, write_averages};
use crate::rules::{Average, DEFAULT_GROUP};
use crate::runtime::{Buffer, Placement, launch, operand};
use crate::tensor::Holder;

/// What an optimizer holds while the averages are in the place of the weights.
pub(super) struct SetAside {
    parts: Vec<SwappedPart>,
    /// A word for each tensor, which is set once the tensor is found to have been overwritten.
    marks: Buffer,
    /// For each type of weights, room for the longest part.
    spare: HashMap<DType, Buffer>,
}

struct SwappedPart {
    /// The weights' own buffer, and the copy of what it held.
    weights: Buffer,
    trained: Buffer,
    average: HeldAverage,
    mark: Buffer,
}

impl SetAside {
    pub fn buffers(&self) -> impl Iterator<Item = &Buffer> {
        let copies = self.parts.iter().map(|part| &part.trained);
        copies.chain(self.spare.values()).chain([&self.marks])
    }

    /// Puts the weights back in each tensor that still holds its average.
    fn restore(&self) -> Checked {
        let device = self.marks.device();
        for part in &self.parts {
            let expected = &self.spare[&part.trained.dtype()].view(0..part.trained.len());
            let target = AverageTarget { out: expected, average: &part.average, weights: None };
            // SAFETY: all four buffers have the part's length and allocations apart, and all but the
            // average have its type.
            unsafe {
                launch::run(device, &[copy_weights(expected, &part.trained, None)])?;
                write_averages(device, [target])?;
                launch::run(device, &[mark_change(&part.mark, &part.weights, expected)])?;
            }
        }
        let mut launches = Vec::new();
        for part in &self.parts {
            // SAFETY: the copy was allocated for these weights.
            launches.push(unsafe { copy_weights(&part.weights, &part.trained, Some(&part.mark)) });
        }
        launch::run(device, &launches)
    }
}

/// An optimizer that is dropped while its averages are swapped in puts the weights back.
impl Drop for Optimizer {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.set_aside.as_ref().map(SetAside::restore) {
            eprintln!("cubestep: the weights could not be put back for their averages: {error}");
        }
    }
}

impl Optimizer {
    /// Makes a group keep an exponential average of its weights, or changes how its averages move.
    /// `average` is a decay, or an [`Average`].
    ///
    /// The average moves in every step, in the pass that updates the weights if there is one. It is f32, and is the array
    /// `"average_weights"`. A group can start to keep an average only while it has no tensors. A
    /// group that only changes the weight decay keeps an average whenever the default group does.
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
    pub fn set_average(&mut self, group: &str, average: impl Into<Average>) -> Result<()> {
        self.change_settings("set_average", |optimizer| {
            let own = optimizer.groups.members_of(group)?;
            let groups = optimizer.groups.list.iter().enumerate();
            let sharers = groups.filter(|(_, other)| {
                group == DEFAULT_GROUP && other.shares_default_average && !other.answers_to(group)
            });
            let members: Vec<_> = own.iter().copied().chain(sharers.map(|own| own.0)).collect();
            optimizer.change_averages(&members, average.into())?;
            if group != DEFAULT_GROUP {
                for index in own {
                    optimizer.groups.list[index].shares_default_average = false;
                }
            }
            Ok(())
        })
    }

    /// [`set_average`](Self::set_average) for every group, and for those that you add later.
    pub fn set_average_all(&mut self, average: impl Into<Average>) -> Result<()> {
        self.change_settings("set_average", |optimizer| {
            let average = average.into();
            optimizer.change_averages(&Vec::from_iter(0..optimizer.groups.list.len()), average)?;
            optimizer.recipe.average_all = Some(average);
            Ok(())
        })
    }

    /// Gives `average` to the groups `members`. If their tensors have no average at all, it is too late.
    fn change_averages(&mut self, members: &[usize], average: Average) -> Checked {
        let mut is_member = vec![false; self.groups.list.len()];
        members.iter().for_each(|&group| is_member[group] = true);
        let mut has_tensors = vec![false; self.groups.list.len()];
        let mut first_tensor = None;
        let mut has_average = false;
        for tensor in 0..self.store.tensors.len() {
            let row = self.groups.row_of(tensor);
            if is_member[row.group] {
                has_tensors[row.group] = true;
                first_tensor.get_or_insert(tensor);
                has_average |= self.groups.average_of(row).is_some();
            }
        }
        if let Some(tensor) = first_tensor.filter(|_| !has_average) {
            let tensor = &self.store.tensors[tensor];
            let name =
                format!("an average for group {:?}, which has {:?},", tensor.group, tensor.name);
            let advice =
                "choose the average before the tensors are added, as with a recipe's `average_all`";
            return Err(ErrorKind::Unexpected { name }.advise(advice));
        }

        let mut changed = Vec::new();
        for &index in members {
            let group = &self.groups.list[index];
            let averaged = group.with_average(average)?;
            if group.average.is_some() || !has_tensors[index] {
                changed.push((index, averaged));
            }
        }
        self.replace_groups(changed);
        for row in self.groups.rows.iter_mut().filter(|row| is_member[row.group]) {
            self.controls.are_current &= row.average.is_none_or(|own| own == average);
            row.average = row.average.and(Some(average));
        }
        Ok(())
    }

    /// The decay of a group's average, if the whole group keeps an average.
    pub fn average_decay(&self, group: &str) -> Result<Option<f64>> {
        named("average_decay", || {
            let average = self.groups.list[self.groups.index_of(group)?].average;
            Ok(average.map(|average| average.decay))
        })
    }

    /// Whether a tensor has an average.
    pub fn has_average(&self, tensor: &str) -> Result<bool> {
        named("has_average", || {
            let parts = self.store.parts.of_tensor(self.store.parts.index_of(tensor)?);
            Ok(self.store.average_of(&parts[0]).is_some())
        })
    }

    /// Sets the weights aside, and puts their averages in their place, for evaluation. It waits
    /// for the device only if an average is on the host.
    ///
    /// A tensor that has no average, or whose average has not started, keeps its weights. Until
    /// [`swap_out_average`](Self::swap_out_average), the optimizer holds a copy of the weights, and
    /// refuses to step, save, load or write. Dropping the optimizer swaps the averages out too. It
    /// cannot reach lent weights: use [`write_average`](Self::write_average) for those.
    pub fn swap_in_average(&mut self) -> Result<()> {
        named("swap_in_average", || {
            self.check_not_swapped()?;
            let device = self.device();
            let allocate = |dtype, len| Buffer::allocate(device, dtype, len, Placement::Caller);
            let averaged = self.averaged_parts()?;
            let marks = Buffer::zeroed(device, DType::U32, self.store.tensors.len())?;
            let mut longest = HashMap::new();
            let mut parts = Vec::new();
            for (tensor, Part { weights, .. }, average) in averaged {
                let len = longest.entry(weights.dtype()).or_insert(0);
                *len = weights.len().max(*len);
                parts.push(SwappedPart {
                    weights: weights.clone(),
                    trained: allocate(weights.dtype(), weights.len())?,
                    average,
                    mark: marks.view(tensor..tensor + 1),
                });
            }
            let spare = longest.into_iter().map(|(dtype, len)| Ok((dtype, allocate(dtype, len)?)));
            let spare = spare.collect::<Checked<_>>()?;

            let copy_all = |ends: fn(&SwappedPart) -> [&Buffer; 2]| {
                // SAFETY: each copy is new, and is as its weights are.
                let launches = parts
                    .iter()
                    .map(ends)
                    .map(|[to, from]| unsafe { copy_weights(to, from, None) });
                launch::run(device, &launches.collect::<Vec<_>>())
            };
            copy_all(|part| [&part.trained, &part.weights])?;
            let targets = parts.iter().map(|part| AverageTarget {
                out: &part.weights,
                average: &part.average,
                weights: None,
            });
            // SAFETY: an average has the length of its weights, and its own slab.
            if let Err(error) = unsafe { write_averages(device, targets) } {
                return copy_all(|part| [&part.weights, &part.trained]).and(Err(error));
            }
            self.set_aside = Some(SetAside { parts, marks, spare });
            Ok(())
        })
    }

    /// Puts back the weights that [`swap_in_average`](Self::swap_in_average) set aside, with the same
    /// bits. A tensor that you have overwritten meanwhile keeps what you wrote.
    pub fn swap_out_average(&mut self) -> Result<()> {
        named("swap_out_average", || {
            check::present("an average that is swapped in", self.set_aside.as_ref())?.restore()?;
            self.set_aside = None;
            Ok(())
        })
    }

    /// Makes the averages the weights for good, whether or not they are swapped in. The trained
    /// weights are lost, and any later step goes on from the averages.
    pub fn keep_average(&mut self) -> Result<()> {
        if self.set_aside.take().is_none() {
            self.overwrite_with_averages()?;
        }
        self.note_averages_are_weights()
    }

    /// See `adapter::OptimizerExt`.
    pub(crate) fn overwrite_with_averages(&mut self) -> Result<()> {
        named("keep_average", || {
            let averaged = self.averaged_parts()?;
            let targets = averaged.iter().map(|(_, part, average)| AverageTarget {
                out: &part.weights,
                average,
                weights: None,
            });
            // SAFETY: an average has the length of its weights, and its own slab.
            unsafe { write_averages(self.device(), targets) }
        })
    }

    /// See `adapter::OptimizerExt`.
    pub(crate) fn note_averages_are_weights(&mut self) -> Result<()> {
        named("keep_average", || {
            self.store.owe_all()?;
            self.pay_debts(Vec::new())
        })
    }

    /// See `adapter::OptimizerExt`.
    pub(crate) fn move_idle_averages<'a>(
        &mut self,
        lent: impl IntoIterator<Item = Option<&'a Buffer>>,
    ) -> Result<()> {
        named("step", || {
            // The step before has been refused, with the reason, and has added no debt.
            if self.check_can_step().is_err() {
                return Ok(());
            }
            let count = self.parts().len();
            self.pay_debts(operand::one_for_each_part("the list of weights", lent, count)?)
        })
    }

    /// Moves each average by what it owes, if its weights are kept or are among `lent`.
    fn pay_debts(&mut self, lent: Vec<Option<&Buffer>>) -> Checked {
        self.upload_for_step()?;
        let parts = &self.store.parts;
        let given = Given { grads: vec![None; parts.list.len()], lent };
        let planned = self.idle_plans.plan(&given, parts)?;
        let mut launches = Vec::new();
        self.step_of(&planned).move_idle_averages(&mut launches);
        launch::run(self.device(), &launches)
    }

    /// Each part that has an average, with the index of its tensor. There must be some, and none lent.
    fn averaged_parts(&self) -> Checked<Vec<(usize, &Part, HeldAverage)>> {
        self.store.check_no_unfinished_load()?;
        let mut averaged = Vec::new();
        for tensor in 0..self.store.tensors.len() {
            for part in self.store.parts.of_tensor(tensor) {
                let Some(average) = self.store.average_of(part) else { continue };
                if part.holder == Holder::Lent {
                    let name = format!("a buffer for the lent tensor {:?}", part.name);
                    return Err(ErrorKind::Missing { name });
                }
                averaged.push((tensor, part, average));
            }
        }
        check::present("a tensor with an average", averaged.first())?;
        Ok(averaged)
    }

    /// Writes the nearest numbers to a tensor's average into `out`, which may be f32, f16 or bf16. It
    /// waits for the device only if the average is on the host.
    ///
    /// Give it a copy of the weights. Before the average has started, it leaves `out` as it is. For a
    /// lent tensor it also reads the weights from `out`, to make up for steps that lacked them.
    pub fn write_average(&self, tensor: &str, out: &Buffer) -> Result<()> {
        named("write_average", || {
            self.store.check_no_unfinished_load()?;
            let index = self.store.parts.index_of(tensor)?;
            let held = self.store.tensors[index].range.clone();
            operand::floats("out", out, self.device())?;
            check::length("out", out.len(), format_args!("{tensor:?}"), held.len())?;
            self.store.parts.written.avoid("out", out)?;
            let mut pieces = Vec::new();
            for part in self.store.parts.of_tensor(index) {
                let average = self.store.average_of(part);
                let average = check::present(format_args!("an average of {tensor:?}"), average)?;
                let piece = out.view(part.range.start - held.start..part.range.end - held.start);
                pieces.push((piece, average, self.trained_weights_of(part)));
            }
            let targets = pieces.iter().map(|(out, average, weights)| AverageTarget {
                out,
                average,
                weights: *weights,
            });
            // SAFETY: each piece has its part's length, and `out` lies in nothing that the optimizer holds.
            unsafe { write_averages(self.device(), targets) }
        })
    }

    /// Where the trained weights of `part` now lie, unless they are lent.
    fn trained_weights_of<'a>(&'a self, part: &'a Part) -> Option<&'a Buffer> {
        let is_own = |swapped: &&SwappedPart| {
            let (a, b) = (&swapped.weights, &part.weights);
            a.allocation().id() == b.allocation().id() && a.bytes() == b.bytes()
        };
        let swapped = self.set_aside.iter().flat_map(|set_aside| &set_aside.parts).find(is_own);
        let kept = (part.holder != Holder::Lent).then_some(&part.weights);
        swapped.map(|swapped| &swapped.trained).or(kept)
    }

    /// Refuses a call that would take the averages for the weights.
    pub(super) fn check_not_swapped(&self) -> Checked {
        self.set_aside.as_ref().map_or(Ok(()), |_| {
            let second = "an average that is swapped in; call `swap_out_average` first".into();
            Err(ErrorKind::Combination { first: "this call".into(), second })
        })
    }
}
