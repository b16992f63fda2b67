//! The optimizer that candle's training loops call.

mod average;
mod init;
mod persist;
mod rates;
mod stepping;

use std::collections::HashSet;
use std::sync::atomic::AtomicUsize;

use candle_core::{Device, Tensor, Var};
use cubestep::{Buffer, Overview, PendingSummary, Recipe, Report};

use crate::error::{Error, Result};
use crate::memory::Memory;

/// cubestep's optimizer for candle's variables. It implements [`candle_nn::Optimizer`].
///
/// [`OptimizerConfig::init`](crate::OptimizerConfig::init) makes an optimizer whose variables have names. The trait's
/// `new` names them by their positions, and that optimizer has no groups and no checkpoints.
pub struct Optimizer {
    inner: cubestep::Optimizer,
    recipe: Recipe,
    /// In the order of the tensors of `inner`.
    variables: Vec<Variable>,
    /// The storage of each variable.
    storages: HashSet<usize>,
    has_names: bool,
    device: Device,
    /// A rate that `set_learning_rate` could not set, and could not return an error for.
    refused_rate: Option<f64>,
    /// The number 1.
    one: Buffer,
    /// How many losses have been scaled whose gradients have not come yet.
    scaled_losses: AtomicUsize,
    has_stepped: bool,
    /// The weights of each variable whose average is swapped in, by the variable's index.
    set_aside: Vec<(usize, Tensor)>,
    /// The last field, so that it is dropped after all buffers.
    memory: Releasing,
}

struct Variable {
    name: String,
    var: Var,
    has_average: bool,
}

/// Gives the device its memory back when it is dropped.
struct Releasing(Memory);

impl Drop for Releasing {
    fn drop(&mut self) {
        drop(self.0.device().client().memory_cleanup());
    }
}

impl Optimizer {
    /// Waits for the device, and reads what the last step found.
    pub fn report(&self) -> Result<Report> {
        Ok(self.inner.report()?)
    }

    /// Starts to read the last step's norm, skip and loss scale, without waiting for the device.
    pub fn summary(&self) -> Result<PendingSummary> {
        Ok(self.inner.summary()?)
    }

    /// What each variable is trained with. It prints as a table.
    pub fn overview(&self) -> Overview {
        self.inner.overview()
    }

    /// cubestep's own optimizer, to read the state, the groups or the footprint.
    pub fn inner(&self) -> &cubestep::Optimizer {
        &self.inner
    }

    /// Multiplies the gradients as they are read: see [`cubestep::Optimizer::set_grad_scale`].
    pub fn set_grad_scale(&mut self, grad_scale: f64) -> Result {
        Ok(self.inner.set_grad_scale(grad_scale)?)
    }

    /// Changes the norm that gradients are clipped to: see [`cubestep::Optimizer::set_max_grad_norm`].
    pub fn set_max_grad_norm(&mut self, max_norm: f64) -> Result {
        Ok(self.inner.set_max_grad_norm(max_norm)?)
    }

    /// Refuses a call that would take the averages for the weights.
    fn check_not_swapped(&self) -> Result {
        if self.set_aside.is_empty() { Ok(()) } else { Err(Error::Swapped) }
    }
}

impl std::fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.inner.fmt(f)
    }
}
