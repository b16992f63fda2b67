//! Sums the gradients of micro-batches until the next step.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::optim::GradientsParams;

use super::Optimizer;
use crate::error::{Error, Result};
use crate::tensors::{adopt, between_streams, fit};
use crate::walk::{self, Gathered};

impl Optimizer {
    /// Adds one micro-batch's gradients to sums in f32, and lets go of the gradients. The next step adds
    /// its own gradients, steps on the sums, and clears them, also if it fails. See [`cubestep::Optimizer::accumulate`].
    ///
    /// With a loss scale, scale each micro-batch's loss. It waits for the fusion thread, but not for
    /// the device.
    pub fn accumulate<M: Module>(
        &mut self,
        model: &M,
        grads: GradientsParams,
    ) -> Result<(), Error> {
        let (_, gathered, _) = walk::take(model.clone(), grads, &self.device);
        self.add_to_sums(gathered)
    }

    /// [`step`](Self::step) on the [accumulated](Self::accumulate) gradients alone.
    #[must_use = "the model is returned"]
    pub fn step_accumulated<M: Module>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        model: M,
    ) -> M {
        self.step(lr, model, GradientsParams::new())
    }

    /// Forgets the gradients that have been [accumulated](Self::accumulate) since the last step.
    pub fn discard_accumulated(&mut self) -> Result<(), Error> {
        self.engine.get_mut().discard_accumulated()?;
        self.summed.clear();
        Ok(())
    }

    /// Refuses a call that would leave the sums out.
    pub(crate) fn check_no_sums(&self) -> Result {
        if self.summed.is_empty() { Ok(()) } else { Err(Error::Accumulated) }
    }

    pub(super) fn add_to_sums(&mut self, mut gathered: Gathered) -> Result {
        self.engine.settle()?;
        if gathered.parameters.is_empty() && gathered.error.is_none() && !self.summed.is_empty() {
            return Ok(());
        }
        self.admit(&mut gathered)?;
        let Gathered { parameters, weights, grads, .. } = gathered;
        drop(weights);
        let job = self.job(&parameters, Vec::new())?;
        let queue = self.engine.queue.clone();
        let grads = queue.buffers(grads)?;
        let inner = self.engine.get_mut();
        // Sums that a failed step has left belong to no later step.
        if self.summed.is_empty() && inner.has_sums() {
            inner.discard_accumulated()?;
        }
        between_streams(&queue, grads.iter(), || {
            let mut buffers = vec![None; inner.parts().len()];
            for (&tensor, grad) in job.tensors.iter().zip(&grads) {
                let dense = fit(&queue.pinned, queue.stream, grad);
                buffers[tensor] = Some(adopt(&queue.pinned, dense.as_ref().unwrap_or(grad))?);
            }
            Ok(inner.accumulate(&buffers)?)
        })?;
        self.summed.extend(parameters.iter().map(|parameter| parameter.id));
        Ok(())
    }
}
