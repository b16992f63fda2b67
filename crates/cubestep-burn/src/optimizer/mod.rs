//! The optimizer that Burn's training loops call.

mod average;
mod batch;
mod engine;
mod import;
mod persist;
mod record_file;
mod recording;
mod roster;
mod scaler;
mod stepping;
mod summary;

use std::sync::Arc;

use burn::module::Module;
use burn::tensor::Tensor;
use cubestep::{Device, Report, Rule};

use crate::config::OptimizerConfig;
use crate::error::{Error, Result};
use crate::tensors::Queue;
use crate::walk::Survey;
pub use batch::Batch;
use engine::Engine;
pub use import::TorchImport;
#[cfg(feature = "train")]
pub(crate) use import::{AdamState, MOMENTS, TIME};
#[cfg(feature = "mpi")]
pub(crate) use persist::{NOTES, has_option};
#[cfg(feature = "train")]
pub(crate) use record_file::{Joined, PLACEHOLDER, carried_ranges, piece_name, take_pieces};
pub use recording::Recording;
use roster::Roster;
pub use scaler::LossScaler;
pub(crate) use scaler::Scale;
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
    /// The model as `init` saw it. Its trained parameters have the first slots.
    survey: Survey,
    roster: Roster,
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
        let (survey, (burn_device, device)) = self.survey(model)?;
        let mut inner = self.optimizer(&Device::from_client(device.client())?)?;
        let mut roster = Roster::default();
        let trained: Vec<_> =
            survey.trained.iter().map(|parameter| (parameter, self.group_of(parameter))).collect();
        roster.add(&mut inner, &trained)?;
        let queue = Queue::new(device, inner.loss_scale());
        let engine = Engine::new(inner, queue);
        Ok(Optimizer {
            scale: Scale::new(engine.queue.clone(), engine.get(), &survey.trained),
            engine,
            device: burn_device,
            config: self,
            survey,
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

    /// Replaces a group's settings, from the next step on: see [`cubestep::Optimizer::set_group`]. The group of
    /// the parameters that no other takes is `"default"`.
    pub fn set_group(&mut self, name: &str, rule: impl Rule) -> Result<(), Error> {
        Ok(self.config.set_group(self.engine.get_mut(), name, rule)?)
    }

    /// Changes the norm that gradients are clipped to: see [`cubestep::Optimizer::set_max_grad_norm`].
    pub fn set_max_grad_norm(&mut self, max_norm: f64) -> Result<(), Error> {
        self.engine.get_mut().set_max_grad_norm(max_norm)?;
        self.config.options = self.inner().options();
        Ok(())
    }

    /// The options, without waiting for the fusion thread.
    #[cfg(feature = "train")]
    pub(crate) fn options(&self) -> cubestep::Options {
        self.config.options
    }
}

impl std::fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.inner().fmt(f)
    }
}
