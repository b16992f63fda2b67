//! Reading and writing a tensor's arrays and step count from the host.

use std::ops::{Range, RangeBounds};

use super::Optimizer;
use crate::check;
use crate::checkpoint::{Arrays, ClockRecord};
use crate::error::{Checked, ErrorKind, Result, named, named_async};
use crate::runtime::{Buffer, blocking};
use crate::tensor::Holder;
use crate::tensor::state::{Role, Storage, WEIGHTS};
use crate::tensor::values::Values;

impl Optimizer {
    /// The weights of a tensor, for the forward pass. For a tensor that is too large for one buffer, see
    /// [`parts`](Self::parts).
    pub fn weights(&self, name: &str) -> Result<&Buffer> {
        named("weights", || {
            let index = self.store.parts.index_of(name)?;
            let tensor = &self.store.tensors[index];
            let kept = (tensor.holder != Holder::Lent).then_some(());
            check::present(format_args!("a buffer for the lent tensor {name:?}"), kept)?;
            let bytes = (tensor.range.len() * size_of::<f32>()) as u64;
            let size = format_args!("the size of {name:?} in bytes, as f32,");
            check::at_most(size, bytes, self.device().max_buffer_bytes())?;
            Ok(self.store.parts.of_tensor(index)[0].weights())
        })
    }

    /// The shape that a tensor was [given](crate::Parameter::shape), if any.
    pub fn shape(&self, tensor: &str) -> Result<Option<&[usize]>> {
        named("shape", || {
            Ok(self.store.tensors[self.store.parts.index_of(tensor)?].shape.as_deref())
        })
    }

    /// A view of one of a rule's state arrays, for your own kernels. It does not wait for the device.
    ///
    /// The array must be f32 or bf16, be on the device, and fit one buffer. [`read`](Self::read) works for any array.
    ///
    /// ```
    /// use cubestep::{AdamW, Buffer, Device, Optimizer, Options, Parameter};
    /// let device = Device::best()?;
    /// let mut optimizer = Optimizer::new(&device, AdamW::new(), Options::new())?;
    /// optimizer.add([Parameter::zeros("w", 2)])?;
    /// optimizer.step([&Buffer::from_slice(&device, &[30.0f32, 40.0])?])?;
    ///
    /// let norm = Buffer::zeros(&device, 1)?;
    /// cubestep::norm(&optimizer.state("w", "exp_avg")?, &norm)?;
    /// assert!((norm.read::<f32>()?[0] - 5.0).abs() < 1e-5);
    ///
    /// optimizer.reset_state("w")?;
    /// assert_eq!((optimizer.read("w", "exp_avg", ..)?, optimizer.step_count("w")?), (vec![0.0; 2], 0));
    /// # Ok::<(), cubestep::Error>(())
    /// ```
    pub fn state(&self, tensor: &str, array: &str) -> Result<Buffer> {
        named("state", || {
            let index = self.store.parts.index_of(tensor)?;
            let specs = &self.store.tensors[index].specs;
            let name = format_args!("state array {array:?} of {tensor:?}");
            let array = check::present(
                name,
                specs.iter().position(|spec| spec.role.is_state() && spec.name == array),
            )?;
            if let Storage::Block8(_) = specs[array].storage {
                return Err(ErrorKind::Combination {
                    first: format!("a view of {name}"),
                    second: "8-bit moments".into(),
                });
            }
            if self.store.buffers(index, array).iter().any(Buffer::is_on_host) {
                let second = "state on the host; call `read`".into();
                return Err(ErrorKind::Combination { first: format!("a view of {name}"), second });
            }
            if specs[array].role == Role::Average {
                self.check_not_swapped()?;
                self.check_average_in_reach(index)?;
                self.store.settle_average(index)?;
            }
            let mut buffers = self.store.buffers(index, array);
            check::at_most(
                format_args!("the number of buffers of {name}"),
                buffers.len() as u64,
                1,
            )?;
            Ok(buffers.remove(0))
        })
    }

    /// Gives a tensor the state and the step count that it had when it was added. Its weights stay as they
    /// are. [`state`](Self::state) has an example.
    pub fn reset_state(&mut self, tensor: &str) -> Result<()> {
        named("reset_state", || {
            self.check_not_swapped()?;
            let index = self.store.parts.index_of(tensor)?;
            let mut arrays = self.store.tensors[index]
                .specs
                .iter()
                .enumerate()
                .filter(|(_, spec)| spec.role.is_state());
            arrays.try_for_each(|(array, _)| self.store.reset(index, array))?;
            self.store.set_clock(index, ClockRecord::default())?;
            self.store.set_step_count(index, 0)
        })
    }

    /// Waits for the device, and returns `range` of one of a tensor's arrays.
    ///
    /// `array` is `"weights"` or the name of a state array, such as `"exp_avg"`. `range` counts from the start of
    /// the whole tensor, also in a shard, and `..` means all the elements that this optimizer holds. The numbers
    /// are f32 however they are held, and weights that have a master copy are read from that copy. The master copy
    /// of lent weights is `"master_weights"`. That copy is zero until the tensor's first step, and a split master of lent
    /// weights cannot be read.
    pub fn read(
        &self,
        tensor: &str,
        array: &str,
        range: impl RangeBounds<usize>,
    ) -> Result<Vec<f32>> {
        blocking("read", self.read_async(tensor, array, range))
    }

    /// The [async form](crate#async) of [`read`](Self::read).
    pub async fn read_async(
        &self,
        tensor: &str,
        array: &str,
        range: impl RangeBounds<usize>,
    ) -> Result<Vec<f32>> {
        named_async("read", async {
            let (index, array, range) = self.locate(tensor, array, range)?;
            let schema = &self.store.tensors[index];
            let role = schema.specs[array].role;
            // The remainders belong to the trained weights, and not to an average that stands in for them.
            let is_swapped = self.set_aside.is_some() && schema.array_with(Role::Average).is_some();
            let lacks_master = role == Role::Weights && is_swapped && schema.has_split_master();
            let storage = if lacks_master { Storage::Bf16 } else { Storage::F32 };
            let values = self.store.read(index, array, range.clone(), storage).await?;
            let mut numbers = values.to_f32().into_owned();
            if role == Role::Average {
                self.catch_up(index, range, &mut numbers).await?;
            }
            Ok(numbers)
        })
        .await
    }

    /// Moves `average`, which is `range` of a tensor's average, by what it owes for steps that lacked its weights.
    async fn catch_up(&self, tensor: usize, range: Range<usize>, average: &mut [f32]) -> Checked {
        let owed = self.store.clock(tensor).await?.map_or(0.0, ClockRecord::share_owed);
        if owed == 0.0 || average.iter().all(|number| number.to_bits() == 0) {
            return Ok(());
        }
        self.check_not_swapped()?;
        self.check_average_in_reach(tensor)?;
        let array = self.store.array_named(tensor, WEIGHTS)?;
        let weights = self.store.read(tensor, array, range, Storage::F32).await?;
        for (number, &weight) in average.iter_mut().zip(&*weights.to_f32()) {
            if number.to_bits() != 0 {
                *number = ((1.0 - owed) * f64::from(*number) + owed * f64::from(weight)) as f32;
            }
        }
        Ok(())
    }

    fn check_average_in_reach(&self, tensor: usize) -> Checked {
        let tensor = &self.store.tensors[tensor];
        if tensor.holder != Holder::Lent {
            return Ok(());
        }
        Err(ErrorKind::Misuse {
            cause: format!(
                "the average of {:?} needs the lent weights, to make up for steps that were not given them",
                tensor.name
            ),
            remedy: "call `write_average`, or an adapter's `averaged`".into(),
        })
    }

    /// Replaces elements of one of a tensor's arrays, from `start` on. See [`read`](Self::read).
    /// An array that is not f32 takes the nearest numbers that it can hold. To bring in 8-bit moments,
    /// call [`write_state`](Self::write_state).
    pub fn write(&mut self, tensor: &str, array: &str, start: usize, values: &[f32]) -> Result<()> {
        named("write", || {
            self.check_not_swapped()?;
            let (index, array, _) =
                self.locate(tensor, array, start..start.saturating_add(values.len()))?;
            // What the average owes is for the old numbers.
            let schema = &self.store.tensors[index];
            let role = schema.specs[array].role;
            // The shards of a tensor must owe alike, or their checkpoints would not load together.
            let is_whole = schema.range.len() == schema.total;
            let is_of_weights = !role.is_state() && schema.holder != Holder::Lent && is_whole;
            if role == Role::Average || is_of_weights {
                self.store.settle_average(index)?;
            }
            self.store.write(index, array, start, Values::nearest(values, Storage::F32))
        })
    }

    /// Replaces whole state arrays of a tensor together, as a load does. Unlike one
    /// [`write`](Self::write) for each array, this keeps 8-bit first moments beside a spike.
    pub fn write_state(&mut self, tensor: &str, arrays: &[(&str, &[f32])]) -> Result<()> {
        named("write_state", || {
            self.check_not_swapped()?;
            let mut writes = Vec::new();
            for &(name, values) in arrays {
                let (index, array, range) = self.locate(tensor, name, ..)?;
                let spec = &self.store.tensors[index].specs[array];
                let rule_array = (spec.role == Role::Rule).then_some(());
                check::present(format_args!("state array {name:?} of {tensor:?}"), rule_array)?;
                check::length(format_args!("{name:?}"), values.len(), "the array", range.len())?;
                let is_first_moment = spec.storage.is_coded_after_others();
                writes.push((is_first_moment, index, array, range.start, values));
            }
            writes.sort_by_key(|&(is_first_moment, ..)| is_first_moment);
            writes.into_iter().try_for_each(|(_, index, array, start, values)| {
                self.store.load(index, array, start, Values::nearest(values, Storage::F32))
            })
        })
    }

    /// Waits for the device, and returns the number of steps that a tensor has taken.
    pub fn step_count(&self, tensor: &str) -> Result<u32> {
        blocking("step_count", self.step_count_async(tensor))
    }

    /// The [async form](crate#async) of [`step_count`](Self::step_count).
    pub async fn step_count_async(&self, tensor: &str) -> Result<u32> {
        let index = named("step_count", || self.store.parts.index_of(tensor))?;
        named_async("step_count", self.store.step_count(index)).await
    }

    /// Sets the number of steps that a tensor has taken, which its bias corrections follow.
    pub fn set_step_count(&mut self, tensor: &str, count: u32) -> Result<()> {
        named("set_step_count", || {
            self.store.set_step_count(self.store.parts.index_of(tensor)?, count)
        })
    }

    /// The index of a tensor and of its array, and `range` once it is known to lie in that array.
    fn locate(
        &self,
        name: &str,
        array: &str,
        range: impl RangeBounds<usize>,
    ) -> Checked<(usize, usize, Range<usize>)> {
        let index = self.store.parts.index_of(name)?;
        let tensor = &self.store.tensors[index];
        let array = self.store.array_named(index, array)?;
        Ok((
            index,
            array,
            check::range(format_args!("{name:?}"), range, tensor.range_of(&tensor.specs[array]))?,
        ))
    }
}
