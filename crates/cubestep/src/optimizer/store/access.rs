//! Reads and writes a tensor's arrays and step count from the host, across its parts.

use std::ops::Range;

use super::array::HeldArray;
use super::parts::Part;
use super::tensors::Store;
use crate::check;
use crate::checkpoint::Arrays;
use crate::error::{Checked, ErrorKind};
use crate::plan::span::overlap;
use crate::runtime::Buffer;
use crate::tensor::Holder;
use crate::tensor::state::{Extent, MASTER, Role, Storage, WEIGHTS};
use crate::tensor::values::Values;

impl Store {
    /// The index of the array that the public calls know as `name`. Both names of the weights mean their most
    /// exact form, and lent weights have only their master copy.
    pub fn array_named(&self, tensor: usize, name: &str) -> Checked<usize> {
        let tensor = &self.tensors[tensor];
        let array = match (name, tensor.holder) {
            (WEIGHTS, Holder::Lent) => None,
            (MASTER, Holder::Lent) if tensor.has_split_master() => {
                return Err(ErrorKind::Misuse {
                    cause: format!(
                        "half of the master of {:?} is in its lent weights",
                        tensor.name
                    ),
                    remedy: "use the weights themselves, or `Rounding::MasterWeights`".into(),
                });
            }
            (MASTER, Holder::Owned | Holder::Adopted) => tensor.array_with(Role::Weights),
            _ => tensor.specs.iter().position(|spec| spec.name == name),
        };
        check::present(format_args!("array {name:?} of {:?}", tensor.name), array)
    }

    /// An array of a tensor, in each of its parts.
    fn held(&self, tensor: usize, array: usize) -> impl Iterator<Item = HeldArray> {
        let parts = self.parts.of_tensor(tensor).iter();
        parts.map(move |part| {
            HeldArray::of(&self.tensors[tensor], part, &self.parts.slabs[part.slab], array)
        })
    }

    /// The array in each part that holds some of `range`, with the piece of `range` that the part holds.
    fn held_over(
        &self,
        tensor: usize,
        array: usize,
        range: Range<usize>,
    ) -> impl Iterator<Item = (HeldArray, Range<usize>)> {
        let with_overlap =
            self.held(tensor, array).map(move |held| (overlap(&held.range, &range), held));
        with_overlap.filter(|(own, _)| !own.is_empty()).map(|(own, held)| (held, own))
    }

    fn write_parts(
        &self,
        tensor: usize,
        array: usize,
        start: usize,
        values: Values,
        write: fn(&HeldArray, usize, Values) -> Checked,
    ) -> Checked {
        // Each part has a copy of its tensor's one number.
        let is_repeated = self.tensors[tensor].specs[array].extent == Extent::Tensor;
        for (held, own) in self.held_over(tensor, array, start..start + values.len) {
            if own.len() == values.len && !is_repeated {
                return write(&held, own.start - held.range.start, values);
            }
            let piece = values.slice(own.start - start..own.end - start);
            write(&held, own.start - held.range.start, piece)?;
        }
        Ok(())
    }

    /// The buffer of an array, in each of the tensor's parts.
    pub fn buffers(&self, tensor: usize, array: usize) -> Vec<Buffer> {
        self.held(tensor, array).map(|held| held.buffer).collect()
    }

    /// Gives an array the value that it had before the first step.
    pub fn reset(&self, tensor: usize, array: usize) -> Checked {
        self.held(tensor, array)
            .try_for_each(|held| held.fill(self.tensors[tensor].specs[array].initial))
    }

    pub fn step_cell(&self, part: &Part) -> Buffer {
        self.parts.slabs[part.slab].steps.view(part.offsets.index..part.offsets.index + 1)
    }

    pub async fn step_count(&self, tensor: usize) -> Checked<u32> {
        Ok(self.step_cell(&self.parts.of_tensor(tensor)[0]).to_vec().await?[0])
    }

    pub fn set_step_count(&self, tensor: usize, count: u32) -> Checked {
        self.parts
            .of_tensor(tensor)
            .iter()
            .try_for_each(|part| self.step_cell(part).copy_from(&[count]))
    }

    async fn steps_of_slabs(&self) -> Checked<Vec<Vec<u32>>> {
        let mut counts = Vec::new();
        for slab in &self.parts.slabs {
            counts.push(slab.steps.to_vec().await?);
        }
        Ok(counts)
    }

    /// Every tensor's step count, with one copy for each slab.
    pub async fn step_counts(&self) -> Checked<Vec<u32>> {
        let counts = self.steps_of_slabs().await?;
        let firsts = self.parts.of_tensors.iter().map(|parts| &self.parts.list[parts.start]);
        Ok(firsts.map(|part| counts[part.slab][part.offsets.index]).collect())
    }

    /// Sets the step count of each tensor for which `counts` has one.
    pub async fn set_step_counts(&self, counts: &[Option<u32>]) -> Checked {
        let mut of_slabs = match counts.contains(&None) {
            true => self.steps_of_slabs().await?,
            false => self.parts.slabs.iter().map(|slab| vec![0; slab.steps.len()]).collect(),
        };
        for (tensor, count) in
            counts.iter().enumerate().filter_map(|(tensor, &count)| Some((tensor, count?)))
        {
            self.parts
                .of_tensor(tensor)
                .iter()
                .for_each(|part| of_slabs[part.slab][part.offsets.index] = count);
        }
        self.parts
            .slabs
            .iter()
            .zip(of_slabs)
            .try_for_each(|(slab, counts)| slab.steps.copy_from(&counts))
    }
}

impl Arrays for Store {
    async fn read(
        &self,
        tensor: usize,
        array: usize,
        range: Range<usize>,
        storage: Storage,
    ) -> Checked<Values<'static>> {
        let mut all = Values { storage, len: range.len(), bytes: Vec::new().into() };
        for (held, own) in self.held_over(tensor, array, range).collect::<Vec<_>>() {
            let values = held
                .read(own.start - held.range.start..own.end - held.range.start, storage)
                .await?;
            if own.len() == all.len {
                return Ok(values);
            }
            all.bytes.to_mut().extend_from_slice(&values.bytes);
        }
        Ok(all)
    }

    fn write(&self, tensor: usize, array: usize, start: usize, values: Values) -> Checked {
        self.write_parts(tensor, array, start, values, HeldArray::write)
    }

    fn load(&self, tensor: usize, array: usize, start: usize, values: Values) -> Checked {
        self.write_parts(tensor, array, start, values, HeldArray::load)
    }
}
