//! A tensor's arrays one by one, as a checkpoint has them, for a framework that keeps state in a form of its own.

use cubestep_kernels::step::layout::clock;
use cubestep_kernels::tile::walk::TILE;

use super::Optimizer;
use crate::check;
use crate::checkpoint::Arrays;
use crate::error::{Checked, Result, named};
use crate::plan::span::pieces;
use crate::runtime::{Buffer, block};
use crate::tensor::remainders::untied;
use crate::tensor::state::{Extent, Role, STEP, Storage};
use crate::tensor::values::Values;

/// One of a tensor's arrays, apart from its weights.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoredArray {
    /// The name that a checkpoint has for it. `"step"` is the step count, and `"average_steps"` counts the steps that
    /// an average has seen. Each of those is one u32.
    pub name: &'static str,
    /// The numbers that it has.
    pub len: usize,
    /// Whether it has a number for each element of the tensor.
    pub is_of_elements: bool,
    /// Whether bf16 holds each of its numbers exactly.
    pub fits_bf16: bool,
    /// The numbers themselves, which you may read and write between steps. It is `None` for an array that is coded in
    /// 8 bits, that is a split master, or that is on the host.
    pub view: Option<Buffer>,
}

impl Optimizer {
    /// See `adapter::StateExt`.
    pub(crate) fn stored_arrays(&self, tensor: &str) -> Result<Vec<StoredArray>> {
        named("stored_arrays", || {
            let index = self.store.parts.index_of(tensor)?;
            let parts = self.store.parts.of_tensor(index);
            check::at_most(
                format_args!("the number of parts of {tensor:?}"),
                parts.len() as u64,
                1,
            )?;
            let count = |name, view| StoredArray {
                name,
                len: 1,
                is_of_elements: false,
                fits_bf16: false,
                view: Some(view),
            };
            let mut arrays = vec![count(STEP, self.store.step_cell(&parts[0]))];
            let schema = &self.store.tensors[index];
            for (array, spec) in
                schema.specs.iter().enumerate().filter(|(_, spec)| spec.role != Role::Weights)
            {
                let is_plain = matches!(spec.storage, Storage::F32 | Storage::Bf16);
                let view = self.store.buffers(index, array).pop();
                arrays.push(StoredArray {
                    name: spec.name,
                    len: schema.range_of(spec).len(),
                    is_of_elements: spec.extent == Extent::Element,
                    fits_bf16: matches!(spec.storage, Storage::Bf16 | Storage::Block8(_)),
                    view: view.filter(|view| is_plain && !view.is_on_host()),
                });
            }
            if let Some(average) = self.store.average_of(&parts[0]) {
                arrays.push(count(
                    "average_steps",
                    average.clock.view(clock::STEPS..clock::STEPS + 1),
                ));
            }
            Ok(arrays)
        })
    }

    /// The index of the array `name` of tensor number `tensor`. It must have `len` numbers, if that is given.
    fn stored_array(&self, tensor: usize, name: &str, len: Option<usize>) -> Checked<usize> {
        let schema = &self.store.tensors[tensor];
        let array =
            schema.specs.iter().position(|spec| spec.name == name && spec.role != Role::Weights);
        let name = format_args!("array {name:?} of {:?}", schema.name);
        let array = check::present(name, array)?;
        let held = schema.range_of(&schema.specs[array]).len();
        check::length("the slice", len.unwrap_or(held), name, held).map(|()| array)
    }

    /// See `adapter::StateExt`.
    pub(crate) fn read_stored(&self, tensor: &str, array: &str, out: &mut [f32]) -> Result<()> {
        named("read_stored", || {
            let index = self.store.parts.index_of(tensor)?;
            let array = self.stored_array(index, array, Some(out.len()))?;
            let schema = &self.store.tensors[index];
            let start = schema.range_of(&schema.specs[array]).start;
            for piece in pieces(out.len(), 256 * TILE) {
                let range = start + piece.start..start + piece.end;
                let values = block(self.store.read(index, array, range, Storage::F32))??;
                out[piece].copy_from_slice(&values.to_f32());
            }
            Ok(())
        })
    }

    /// See `adapter::StateExt`.
    pub(crate) fn load_stored(
        &mut self,
        tensor: &str,
        arrays: &[(&str, Option<&[f32]>)],
    ) -> Result<()> {
        named("load_stored", || {
            self.check_not_swapped()?;
            let index = self.store.parts.index_of(tensor)?;
            let schema = &self.store.tensors[index];
            let found = arrays.iter().map(|&(name, numbers)| {
                Ok((self.stored_array(index, name, numbers.map(<[_]>::len))?, numbers))
            });
            let mut found = found.collect::<Checked<Vec<_>>>()?;
            found.sort_by_key(|&(array, _)| schema.specs[array].storage.is_coded_after_others());
            for (array, numbers) in found {
                let spec = &schema.specs[array];
                let values = match numbers {
                    None => {
                        self.store.reset(index, array)?;
                        continue;
                    }
                    Some(numbers) if spec.storage.is_remainder() => Values::of_f32(
                        &Vec::from_iter(numbers.iter().map(|&own| untied(own, false))),
                    ),
                    Some(numbers) => Values::nearest(numbers, Storage::F32),
                };
                self.store.load(index, array, schema.range_of(spec).start, values)?;
            }
            Ok(())
        })
    }
}
