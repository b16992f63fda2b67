//! The optimizer that Burn's training loops call.

mod accumulate;
mod average;
mod batch;
mod engine;
mod recording;
mod roster;
mod scaler;
mod state;
mod stepping;
mod summary;

use std::sync::Arc;

use burn::module::{Module, ParamId};
use burn::tensor::Tensor;
use cubestep::adapter::OptimizerExt;
use cubestep::{AnyRule, Average, Device, Options, Overview, Report};
use rustc_hash::FxHashSet;

use crate::config::OptimizerConfig;
use crate::error::{Error, Result};
use crate::tensors::Queue;
use crate::walk::Census;
pub use batch::Batch;
use engine::Engine;
#[cfg(feature = "train")]
pub(crate) use engine::JobKind;
pub use recording::Recording;
use roster::Roster;
pub use scaler::LossScaler;
pub(crate) use scaler::Scale;
#[cfg(feature = "mpi")]
pub(crate) use state::NOTES;
pub use state::TorchImport;
#[cfg(feature = "train")]
pub(crate) use state::{
    AdamState, Joined, MOMENTS, PLACEHOLDER, TIME, carried_ranges, piece_name, take_pieces,
};
#[cfg(feature = "train")]
pub(crate) use stepping::rates;
pub use summary::PendingSummary;
#[cfg(feature = "train")]
pub(crate) use summary::SummaryLog;

/// cubestep's optimizer for a Burn module, from [`OptimizerConfig::init`].
///
/// State follows each parameter's id, as it does in Burn's own optimizers. In reports and checkpoints, it is named
/// by the parameter's path.
pub struct Optimizer {
    pub(crate) engine: Engine,
    /// It has autodiff off.
    pub(crate) device: burn::tensor::Device,
    config: OptimizerConfig,
    /// A copy of the options, which can be read without waiting for the fusion thread.
    options: Options,
    /// The model as `init` saw it. Its trained parameters have the first slots.
    census: Census,
    roster: Roster,
    /// The parameters whose gradients have been accumulated since the last step.
    summed: FxHashSet<ParamId>,
    scale: Arc<Scale>,
    #[cfg(feature = "train")]
    pub(crate) log: Arc<SummaryLog>,
    /// Whether the state came from a checkpoint or a record.
    pub(crate) was_loaded: bool,
    /// Whether some step has had gradients.
    has_stepped: bool,
}

impl OptimizerConfig {
    /// An optimizer with state for each of `model`'s parameters that requires a gradient.
    ///
    /// Call it on the thread that trains. Steps from another are right, but wait for the device.
    pub fn init(self, model: &impl Module) -> Result<Optimizer, Error> {
        let (census, (burn_device, device)) = Census::of(model)?;
        let assignments = self.resolve(&census)?;
        let own_device = Device::from_client(device.client())?;
        let mut inner = cubestep::Optimizer::with_recipe(&own_device, &self.recipe)?;
        let mut roster = Roster::default();
        roster.add(&mut inner, &census.trained.iter().zip(assignments).collect::<Vec<_>>())?;
        let queue = Queue::new(device, inner.loss_scale());
        let engine = Engine::new(inner, queue);
        Ok(Optimizer {
            scale: Scale::new(engine.queue.clone(), engine.get(), &census.trained),
            engine,
            device: burn_device,
            options: self.recipe.get_options(),
            summed: FxHashSet::default(),
            config: self,
            census,
            roster,
            #[cfg(feature = "train")]
            log: Default::default(),
            was_loaded: false,
            has_stepped: false,
        })
    }
}

impl Optimizer {
    /// What multiplies a loss by this optimizer's [loss scale](crate::LossScale). A model can hold it.
    pub fn scaler(&self) -> LossScaler {
        LossScaler::new(&self.scale)
    }

    /// The one number that the next loss must be multiplied by, under a [`LossScale`](crate::LossScale).
    /// It is a copy that is made on the device, so nothing waits. It has autodiff off.
    ///
    /// Call it anew for each step, in place of the [`scaler`](Self::scaler). To log the scale, use
    /// [`summary`](Self::summary).
    pub fn loss_scale(&self) -> Tensor<1> {
        self.scale.note_read();
        self.scale.factor()
    }

    /// Waits for the device, and reads what the last step found. [`summary`](Self::summary) does not wait.
    pub fn report(&mut self) -> Result<Report, Error> {
        self.engine.settle()?;
        Ok(self.inner().report()?)
    }

    /// cubestep's own optimizer, to read the state or the groups.
    pub fn inner(&self) -> &cubestep::Optimizer {
        self.engine.get()
    }

    /// Multiplies the gradients as they are read: see [`cubestep::Optimizer::set_grad_scale`].
    pub fn set_grad_scale(&mut self, grad_scale: f64) -> Result<(), Error> {
        Ok(self.engine.get_mut().set_grad_scale(grad_scale)?)
    }

    /// What each parameter is trained with. It prints as a table. Until the first step, the rates are
    /// those that go with the default rule's `lr`.
    pub fn overview(&self) -> Overview {
        self.inner().overview()
    }

    /// Replaces a group's settings, from the next step on: see [`cubestep::Optimizer::set_group`]. The
    /// group keeps its factor on the rate, and a `rule` with another `lr` is an error.
    pub fn set_group(&mut self, name: &str, rule: impl Into<AnyRule>) -> Result<(), Error> {
        Ok(self.engine.get_mut().set_group_but_rate(name, rule)?)
    }

    /// Changes how a group's averages move, from the next step on.
    pub fn set_average(&mut self, group: &str, average: impl Into<Average>) -> Result<(), Error> {
        Ok(self.engine.get_mut().set_average(group, average)?)
    }

    /// Changes how all averages move, from the next step on.
    pub fn set_average_all(&mut self, average: impl Into<Average>) -> Result<(), Error> {
        Ok(self.engine.get_mut().set_average_all(average)?)
    }

    /// Changes the norm that gradients are clipped to: see [`cubestep::Optimizer::set_max_grad_norm`].
    pub fn set_max_grad_norm(&mut self, max_norm: f64) -> Result<(), Error> {
        self.engine.get_mut().set_max_grad_norm(max_norm)?;
        self.options = self.inner().options();
        Ok(())
    }

    /// The options, without waiting for the fusion thread.
    #[cfg(feature = "train")]
    pub(crate) fn options(&self) -> Options {
        self.options
    }
}

impl std::fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.inner().fmt(f)
    }
}
