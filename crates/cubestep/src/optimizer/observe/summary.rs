//! The few numbers that a training loop logs, read without holding up the device.

use cubestep_kernels::step::layout::decision;

use crate::error::{Result, named, named_async};
use crate::optimizer::{LastStep, Optimizer};
use crate::runtime::{PendingRead, blocking};

/// A step's norm, skip and loss scale. A [`Report`](crate::Report) has these and each tensor's norm.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// As [`Report::norm`](crate::Report::norm).
    pub norm: Option<f32>,
    /// What clipping multiplied the gradients by. It means nothing on a skipped step.
    pub clip_factor: f32,
    /// Whether the step was skipped.
    pub skipped: bool,
    /// The number of steps that have been skipped, this one included.
    pub skipped_steps: u32,
    /// The loss scale for the next backward pass.
    pub loss_scale: f32,
}

impl Summary {
    /// From the words of the decision, followed by the loss scale. A step that measured nothing is not
    /// `is_decided`, and has left the words of an earlier step.
    pub(super) fn of_words(words: &[u32], is_decided: bool) -> Self {
        let of_step = |index: usize| is_decided.then(|| words[index]);
        Self {
            norm: of_step(decision::NORM).map(f32::from_bits),
            clip_factor: of_step(decision::CLIP_FACTOR).map_or(1.0, f32::from_bits),
            skipped: of_step(decision::SKIPPED).is_some_and(|word| word != 0),
            skipped_steps: words[decision::SKIPPED_STEPS],
            loss_scale: f32::from_bits(words[decision::COUNT]),
        }
    }
}

/// A [`Summary`] on its way from the device, from [`Optimizer::summary`]. Later steps do not change it.
/// Dropping it waits as [`wait`](Self::wait) does, except in a browser.
pub struct PendingSummary {
    read: PendingRead,
    is_decided: bool,
}

impl Optimizer {
    /// Starts to read the last step's summary, without waiting for the device.
    ///
    /// Queue the next step before you wait for the summary, and the device is never idle. On the CPU backend, this
    /// call does wait for the step.
    ///
    /// ```
    /// use cubestep::{AdamW, Buffer, Device, Optimizer, Options, Parameter};
    /// let device = Device::best()?;
    /// let mut optimizer = Optimizer::new(&device, AdamW::new(), Options::new().max_grad_norm(1.0))?;
    /// optimizer.add([Parameter::zeros("w", 1)])?;
    ///
    /// let (mut late, mut norms) = (None, Vec::new());
    /// for grad in [2.0f32, 4.0, 8.0] {
    ///     optimizer.step([&Buffer::from_slice(&device, &[grad])?])?;
    ///     if let Some(earlier) = late.replace(optimizer.summary()?) {
    ///         norms.extend(earlier.wait()?.norm.map(f32::round));
    ///     }
    /// }
    /// assert_eq!(norms, [2.0, 4.0]);
    /// # Ok::<(), cubestep::Error>(())
    /// ```
    pub fn summary(&self) -> Result<PendingSummary> {
        named("summary", || {
            Ok(PendingSummary {
                read: PendingRead::start(
                    self.device(),
                    [&self.controls.decision, self.loss_scale()],
                )?,
                is_decided: matches!(self.last, LastStep::Decided(_)),
            })
        })
    }
}

impl PendingSummary {
    /// Waits for the summary's own step, but not for work that was queued after it.
    pub fn wait(self) -> Result<Summary> {
        blocking("summary", self.wait_async())
    }

    /// The [async form](crate#async) of [`wait`](Self::wait).
    pub async fn wait_async(self) -> Result<Summary> {
        named_async("summary", async {
            Ok(Summary::of_words(&self.read.wait().await?, self.is_decided))
        })
        .await
    }
}

impl std::fmt::Debug for PendingSummary {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PendingSummary").finish_non_exhaustive()
    }
}
