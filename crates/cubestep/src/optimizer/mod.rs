//! A whole model's step, in a few launches.
//!
//! The folders are layers: `settings`, then `store`, then `step`. The files beside this one are the public calls.

mod settings;

mod store;

mod step;

mod accumulate;
mod average;
mod configure;
mod gradient_slab;
mod observe;
mod persist;
mod rates;
mod recording;
mod state;
mod stepping;
mod stored;
mod tensors;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub use gradient_slab::GradientSlab;
pub use observe::{Footprint, Overview, PendingSummary, Report, Summary, TensorOverview};
pub use recording::{CapturedStep, Recording};
use settings::{Controls, GroupList};
pub use step::{Gradients, IntoGradients, TensorKey};
use step::{PlanCache, StepPlan};
pub use stepping::Measurement;
pub use store::{MAX_TENSORS, Parameter, Part, TensorId};
use store::{Parts, Store};
pub use stored::StoredArray;

use crate::error::{Result, named, named_async};
use crate::recipe::{Groups, Options, Recipe};
use crate::rules::{AnyRule, DEFAULT_GROUP};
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
    /// What new tensors get. Its groups and options are only the first ones.
    recipe: Recipe,
    options: Options,
    groups: GroupList,
    controls: Controls,
    store: Store,
    plans: PlanCache,
    /// The plans of the passes that only move averages.
    idle_plans: PlanCache,
    last: LastStep,
    /// The sums of the micro-batches, from the first call of `accumulate` on.
    sums: Option<GradientSlab>,
    /// The first tensor of which this optimizer holds only a range.
    first_shard: Option<usize>,
    /// Whether the step that is being queued continues the last one.
    is_in_later_piece: bool,
    /// Whether the program sets the one rate, so that the groups' rates are not their rules' peaks.
    is_scheduled: bool,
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
    pub fn new(device: &Device, rule: impl Into<AnyRule>, options: Options) -> Result<Self> {
        Self::with_groups(device, &Groups::new(rule), options)
    }

    /// An optimizer with no tensors yet, and these groups.
    pub fn with_groups(device: &Device, groups: &Groups, options: Options) -> Result<Self> {
        Self::with_recipe(device, &groups.0.clone().options(options))
    }

    /// See `adapter::OptimizerExt`.
    pub(crate) fn with_recipe(device: &Device, recipe: &Recipe) -> Result<Self> {
        named("new", || {
            let groups = recipe.plan_groups()?;
            let controls = Controls::new(device, &recipe.options)?;
            let generation = next_generation();
            let mut parts = Parts::new(device, generation);
            parts.written.insert("the loss scale".into(), &controls.loss_scale);
            let mut optimizer = Self {
                recipe: recipe.clone(),
                options: recipe.options,
                groups: GroupList::default(),
                controls,
                store: Store::new(parts),
                plans: PlanCache::default(),
                idle_plans: PlanCache::default(),
                last: LastStep::Unmeasured,
                sums: None,
                first_shard: None,
                is_scheduled: false,
                is_in_later_piece: false,
                set_aside: None,
                generation,
            };
            groups.into_iter().try_for_each(|group| optimizer.push_group(group))?;
            Ok(optimizer)
        })
    }

    /// Forgets the plans, and makes every recording stale.
    fn outdate_plans(&mut self) {
        self.plans = PlanCache::default();
        self.idle_plans = PlanCache::default();
        self.generation = next_generation();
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
