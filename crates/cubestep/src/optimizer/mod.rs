//! A whole model's step, in a few launches.
//!
//! The folders are layers: `settings`, then `store`, then `step`. The files beside this one are the public calls.

mod settings;

mod store;

mod step;

mod adapters;
mod average;
mod configure;
mod footprint;
mod gradient_slab;
mod persist;
mod recording;
mod report;
mod state;
mod stepping;
mod summary;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub use adapters::CapturedStep;
pub use footprint::Footprint;
pub use gradient_slab::GradientSlab;
pub use recording::Recording;
pub use report::Report;
use settings::{Controls, GroupList};
pub use settings::{DynamicScale, LossScale, Options};
pub use step::{Gradients, IntoGradients, TensorKey};
use step::{PlanCache, StepPlan};
pub use stepping::Measurement;
pub use store::{MAX_TENSORS, Parameter, Part, TensorId};
use store::{Parts, Store};
pub use summary::{PendingSummary, Summary};

use crate::error::{Result, named, named_async};
use crate::rules::{DEFAULT_GROUP, GroupChoice, Groups, Rule};
use crate::runtime::{Device, blocking};

/// The optimizer of a whole model: named tensors in parameter groups, stepped in a few launches.
///
/// The norm, clipping, skipping, the loss scale and the step counts all live on the device, so a step never waits
/// for the device.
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
    options: Options,
    groups: GroupList,
    controls: Controls,
    store: Store,
    plans: PlanCache,
    last: LastStep,
    /// The weights, while their averages are swapped in.
    set_aside: Option<average::SetAside>,
    /// Differs between optimizers, and changes whenever a recording would no longer fit.
    generation: u64,
}

/// What the device holds of the last step, for its report.
enum LastStep {
    Unmeasured,
    /// The plan's partial sums are of gradients that have not been applied yet.
    Measured(Arc<StepPlan>),
    /// The decision belongs to the last step. So do the plan's partial sums, if this optimizer measured that step.
    Decided(Option<Arc<StepPlan>>),
}

fn next_generation() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Optimizer {
    /// The name of the group that [`new`](Self::new) makes, and that a [`Parameter`] joins unless it
    /// names another.
    pub const DEFAULT_GROUP: &str = DEFAULT_GROUP;

    /// An optimizer with no tensors yet, and one group with the settings `rule`.
    pub fn new(device: &Device, rule: impl Rule, options: Options) -> Result<Self> {
        Self::with_groups(device, &Groups::new(rule), options)
    }

    /// An optimizer with no tensors yet, and these groups.
    pub fn with_groups(device: &Device, groups: &Groups, options: Options) -> Result<Self> {
        let mut optimizer = named("new", || {
            options.check()?;
            let (controls, generation) = (Controls::new(device, &options)?, next_generation());
            let mut parts = Parts::new(device, generation);
            parts.written.insert("the loss scale".into(), &controls.loss_scale);
            let mut optimizer = Self {
                options,
                groups: GroupList::default(),
                controls,
                store: Store::new(parts),
                plans: PlanCache::default(),
                last: LastStep::Unmeasured,
                set_aside: None,
                generation,
            };
            optimizer.push_group(DEFAULT_GROUP, groups.default.clone()).map(|()| optimizer)
        })?;
        for (name, entry) in &groups.entries {
            match entry {
                GroupChoice::Rule(rule) => {
                    named("add_group", || optimizer.push_group(name, rule.clone()))?
                }
                GroupChoice::Precision(precision) => optimizer.set_precision(name, *precision)?,
                GroupChoice::Average(decay) => optimizer.set_average(name, *decay)?,
            }
        }
        Ok(optimizer)
    }

    /// Adds tensors, with their state as it is before a first step. You can add more tensors between steps.
    ///
    /// Tensors that are added in one call share slabs and launches, so add a model's tensors together.
    /// Add tied weights once.
    pub fn add<'a>(&mut self, parameters: impl IntoIterator<Item = Parameter<'a>>) -> Result<()> {
        named("add", || {
            let parameters: Vec<_> = parameters.into_iter().take(MAX_TENSORS + 1).collect();
            self.store.add(&parameters, &self.groups, &self.options)?;
            self.generation = next_generation();
            Ok(())
        })
    }

    /// The parts, in the order in which their tensors were added. A step takes one gradient for each part. A part
    /// is a whole tensor, or a piece of a tensor that is too large for one buffer.
    pub fn parts(&self) -> &[Part] {
        &self.store.parts.list
    }

    /// The id of a tensor, for [`Gradients`].
    pub fn id(&self, tensor: &str) -> Result<TensorId> {
        named("id", || self.store.parts.id_of(tensor))
    }

    /// The device that holds the state.
    pub fn device(&self) -> &Device {
        &self.store.parts.device
    }

    /// Waits for the device. It is an error if a step failed there.
    pub fn sync(&self) -> Result<()> {
        blocking("sync", self.sync_async())
    }

    /// The [async form](crate#async) of [`sync`](Self::sync).
    pub async fn sync_async(&self) -> Result<()> {
        let pending = {
            let parts = &self.store.parts;
            let state = parts.slabs.iter().flat_map(|slab| slab.arrays.iter().chain([&slab.steps]));
            let written = state.chain(&parts.allocations).chain([&self.controls.decision]);
            self.device().wait_for(written)
        };
        named_async("sync", pending.wait()).await
    }
}

impl std::fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Optimizer")
            .field("device", self.device())
            .field("options", &self.options)
            .field("groups", &self.groups.list.len())
            .field("tensors", &self.store.tensors.len())
            .finish_non_exhaustive()
    }
}
