//! A whole model's step, in a few launches.

mod bank;
mod blocks;
mod footprint;
mod group;
mod load;
mod options;
mod parameter;
mod parts;
mod precision;
mod recording;
mod report;
mod save;
mod schedule;
mod slab;
mod state;
mod step;
mod stored;
mod table;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cubestep_kernels::control::{input, verdict};

pub use footprint::Footprint;
pub use options::{LossScale, Options};
pub use parameter::{MAX_TENSORS, Parameter};
pub use parts::Part;
pub use precision::{MomentType, Precision, Rounding};
pub use recording::Recording;
pub use report::Report;
pub use slab::GradientSlab;
pub use step::Measurement;

use crate::error::{Checked, ErrorKind, Result, named};
use crate::{Buffer, DType, Device, Rule, check};
use bank::Bank;
use group::Group;
use parameter::{Holder, Tensor};
use parts::Parts;
use schedule::Schedule;

/// The optimizer of a whole model: named tensors in parameter groups, stepped in a few launches.
///
/// The norm, clipping, skipping, the loss scale and the step counts all live on the device, so a step
/// never waits for it.
///
/// ```
/// use cubestep::{AdamW, Buffer, Device, Optimizer, Options, Parameter};
/// # fn main() -> cubestep::Result<()> {
/// let device = Device::best()?;
/// let mut optimizer = Optimizer::new(&device, AdamW::new(), Options::new().max_grad_norm(1.0))?;
/// optimizer.add_group("no decay", AdamW::new().weight_decay(0.0))?;
/// optimizer.add([
///     Parameter::owned("weight", &[0.5, -0.5]),
///     Parameter::owned("bias", &[0.0]).group("no decay"),
/// ])?;
///
/// let grads = [Buffer::from_slice(&device, &[3.0f32, 0.0])?, Buffer::from_slice(&device, &[4.0f32])?];
/// optimizer.step(&grads)?;
/// assert!((optimizer.report()?.clip_factor - 0.2).abs() < 1e-6);
/// # Ok(()) }
/// ```
pub struct Optimizer {
    device: Device,
    options: Options,
    /// Differs between optimizers, and changes when a tensor or a group is added.
    layout: u64,
    groups: Vec<Group>,
    /// Each group's index, and where its values begin in `inputs`.
    group_places: HashMap<String, (usize, usize)>,
    tensors: Vec<Tensor>,
    tensor_indices: HashMap<Arc<str>, usize>,
    parts: Parts,
    banks: Vec<Bank>,
    grad_scale: f32,
    /// What the host sets: [`input`], then each group's values.
    inputs: Buffer,
    inputs_are_current: bool,
    /// The last [`verdict`].
    outcome: Buffer,
    loss_scale: Buffer,
    /// The schedule whose partial sums are of the last gradients that were measured.
    measured: Option<Arc<Schedule>>,
    /// Whether `outcome` is of those gradients.
    has_verdict: bool,
}

/// The most groups in an optimizer.
const MAX_GROUPS: usize = 1 << 12;

fn new_layout() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Optimizer {
    /// The name of the group that [`new`](Self::new) makes, and that a [`Parameter`] joins unless it
    /// names another.
    pub const DEFAULT_GROUP: &str = "default";

    /// An optimizer with no tensors yet, and one group with the settings `rule`.
    pub fn new(device: &Device, rule: impl Rule, options: Options) -> Result<Self> {
        named("new", || {
            options.check()?;
            let loss_scale = Buffer::upload(device, &[options.first_loss_scale()])?;
            let mut optimizer = Self {
                device: device.clone(),
                options,
                layout: new_layout(),
                groups: Vec::new(),
                group_places: HashMap::new(),
                tensors: Vec::new(),
                tensor_indices: HashMap::new(),
                parts: Parts::new(device, Some(&loss_scale)),
                banks: Vec::new(),
                grad_scale: 1.0,
                inputs: Buffer::allocate(device, DType::F32, input::COUNT)?,
                inputs_are_current: false,
                outcome: Buffer::upload(device, &[0.0f32; verdict::COUNT])?,
                loss_scale,
                measured: None,
                has_verdict: false,
            };
            optimizer.push_group(Group::new(Self::DEFAULT_GROUP, rule, options.precision)?)?;
            Ok(optimizer)
        })
    }

    /// Adds a parameter group. Its rule may differ from those of the other groups.
    pub fn add_group(&mut self, name: &str, rule: impl Rule) -> Result<()> {
        named("add_group", || self.push_group(Group::new(name, rule, self.options.precision)?))
    }

    fn push_group(&mut self, group: Group) -> Checked {
        if self.group_places.contains_key(&group.name) {
            return Err(ErrorKind::Duplicate { name: format!("group {:?}", group.name) });
        }
        check::at_most("the number of groups", self.groups.len() as u64 + 1, MAX_GROUPS as u64)?;
        table::check_bindings(group.state.len(), self.device.limits())?;
        let place = (self.groups.len(), self.inputs.len());
        self.inputs = Buffer::allocate(&self.device, DType::F32, place.1 + group.values.len())?;
        self.inputs_are_current = false;
        self.layout = new_layout();
        self.group_places.insert(group.name.clone(), place);
        self.groups.push(group);
        Ok(())
    }

    fn group_place(&self, name: &str) -> Checked<(usize, usize)> {
        check::present(format_args!("group {name:?}"), self.group_places.get(name).copied())
    }

    /// The settings of a group whose rule is `R`.
    pub fn group<R: Rule>(&self, name: &str) -> Result<&R> {
        named("group", || self.groups[self.group_place(name)?.0].settings())
    }

    /// Replaces a group's settings, from the next step on. The rule and its state arrays must stay
    /// the same, so `amsgrad` cannot be turned on or off.
    pub fn set_group(&mut self, name: &str, rule: impl Rule) -> Result<()> {
        named("set_group", || self.change_group(name, |group| group.with(rule)))
    }

    /// Sets a group's learning rate, from the next step on.
    pub fn set_lr(&mut self, group: &str, lr: f64) -> Result<()> {
        named("set_lr", || self.change_group(group, |group| group.with_lr(lr)))
    }

    /// Sets how a group that has no tensors yet will hold them, in place of [`Options::precision`].
    pub fn set_precision(&mut self, group: &str, precision: Precision) -> Result<()> {
        named("set_precision", || {
            let (index, _) = self.group_place(group)?;
            if let Some(tensor) = self.tensors.iter().find(|tensor| tensor.group == index) {
                let name =
                    format!("a new precision for group {group:?}, which has {:?},", tensor.name);
                return Err(ErrorKind::Unexpected { name });
            }
            self.groups[index].set_precision(precision)
        })
    }

    /// The options, and each group's rule, settings and precision, as lines of text.
    ///
    /// Shards that give the same lines are set up alike. The wording may change in any release.
    pub fn describe(&self) -> Result<Vec<String>> {
        named("describe", || {
            let groups = self.groups.iter().map(|group| {
                let Group { name, rule, precision, .. } = group;
                Ok(format!("group {name:?}: {rule} {}, {precision:?}", group.to_json()?))
            });
            let own = [format!("{:?}", self.options), format!("grad_scale {}", self.grad_scale)];
            own.into_iter().map(Ok).chain(groups).collect()
        })
    }

    fn change_group(
        &mut self,
        name: &str,
        change: impl FnOnce(&Group) -> Checked<Group>,
    ) -> Checked {
        let (index, _) = self.group_place(name)?;
        let changed = change(&self.groups[index])?;
        self.inputs_are_current &= changed.values == self.groups[index].values;
        self.groups[index] = changed;
        Ok(())
    }

    /// Multiplies every gradient as it is read, before the norm is taken, until it is set again.
    /// It starts at 1. For the mean of `n` micro-batches, give `1 / n`.
    pub fn set_grad_scale(&mut self, grad_scale: f64) -> Result<()> {
        named("set_grad_scale", || {
            let grad_scale = check::finite("grad_scale", grad_scale)? as f32;
            self.inputs_are_current &= grad_scale == self.grad_scale;
            self.grad_scale = grad_scale;
            Ok(())
        })
    }

    /// The one f32 that the next backward pass must multiply its loss by. It is 1 without a
    /// [`LossScale`]. A kernel that reads it after a step sees the new value.
    pub fn loss_scale(&self) -> &Buffer {
        &self.loss_scale
    }

    /// What a step takes one gradient for, in order: each tensor as it was added, unless it is too
    /// large for one buffer.
    pub fn parts(&self) -> &[Part] {
        self.parts.list()
    }

    /// The weights of a tensor, for the forward pass. For one that is too large for one buffer, see
    /// [`parts`](Self::parts).
    pub fn weights(&self, name: &str) -> Result<&Buffer> {
        named("weights", || {
            let tensor = self.tensor(name)?;
            check::present(
                format_args!("a buffer for the lent tensor {name:?}"),
                (tensor.holder != Holder::Caller).then_some(()),
            )?;
            let bytes = (tensor.range.len() * size_of::<f32>()) as u64;
            let size = format_args!("the size of {name:?} in bytes, as f32,");
            check::at_most(size, bytes, self.device.max_buffer_bytes())?;
            Ok(self.parts_of(tensor)[0].weights())
        })
    }

    /// The device that holds the state.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Waits for the device. It is an error if a step failed there.
    pub fn sync(&self) -> Result<()> {
        named("sync", || {
            let state = self.banks.iter().flat_map(|bank| bank.arrays.iter().chain([&bank.steps]));
            self.device.wait_for(state.chain(self.parts.allocations()).chain([&self.outcome]))
        })
    }

    fn parts_of(&self, tensor: &Tensor) -> &[Part] {
        &self.parts()[tensor.parts.clone()]
    }

    fn tensor(&self, name: &str) -> Checked<&Tensor> {
        let index = check::present(format_args!("tensor {name:?}"), self.tensor_indices.get(name))?;
        Ok(&self.tensors[*index])
    }
}

impl std::fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Optimizer")
            .field("device", &self.device)
            .field("options", &self.options)
            .field("groups", &self.groups.len())
            .field("tensors", &self.tensors.len())
            .finish_non_exhaustive()
    }
}
