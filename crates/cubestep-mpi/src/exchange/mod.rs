//! Moves gradients, measurements and weights between the ranks: through the host, or from GPU to GPU.

pub(crate) mod bytes;
mod host;
#[cfg(feature = "nccl")]
mod nccl;
mod setup;

use cubestep::Buffer;

use crate::error::Result;
use crate::ranks::Ranks;
pub(crate) use setup::Setup;
pub use setup::Transport;

/// A gradient, or none, for each whole tensor.
pub(crate) type Grads = [Option<Buffer>];

/// A call that takes the ranks is collective. If its rank fails, the call goes on taking part, and returns the error
/// on that rank alone.
pub(crate) trait Exchange: Send + Sync {
    /// For each tensor, the mean gradient of our piece.
    fn means(&self) -> &[Buffer];

    /// Gives all ranks the weights of rank 0.
    fn broadcast(&self, ranks: &Ranks) -> Result;

    /// Refuses a gradient that cannot be sent.
    fn check_gradient(&self, _name: &dyn Fn() -> String, _grad: &Buffer) -> Result {
        Ok(())
    }

    /// May start to send the gradients that there are so far. [`reduce`](Self::reduce) returns any failure.
    fn offer(&mut self, _grads: &Grads) {}

    /// May start to send all else, before the ranks have agreed on the step. Another rank's device may be waiting for
    /// that, and its host for its device.
    fn offer_the_rest(&mut self, _grads: &Grads) {}

    /// Writes the means, for which a missing gradient counts as zeros.
    fn reduce(&mut self, ranks: &Ranks, grads: &Grads) -> Result;

    /// After the ranks have failed to agree on a call, completes what any of them has started to send. The gradients
    /// that have been offered will be sent again.
    fn catch_up(&self, _ranks: &Ranks) {}

    /// Lets go of the gradients that have been offered, in place of `reduce`. All ranks must have sent as much.
    fn forget(&mut self) {}

    /// Steps `local` on `means`, by the norm over all ranks. `reduced` is the outcome of `reduce`. If any rank has
    /// failed before the update, none updates.
    fn update(
        &self,
        ranks: &Ranks,
        local: &mut cubestep::Optimizer,
        means: &[Option<&Buffer>],
        reduced: Result,
    ) -> Result;

    /// Gives all ranks each rank's share of the weights.
    fn gather(&self, ranks: &Ranks) -> Result;

    /// Fails if some exchange has been given up, so that the device's numbers mean nothing.
    fn check(&self) -> Result {
        Ok(())
    }
}
