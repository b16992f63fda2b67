//! Reads a step's norm, skip and loss scale without holding up the training thread.

use std::sync::{Arc, Mutex};

use cubestep::Summary;

use super::Optimizer;
use super::engine::Failure;
use crate::error::{Error, Result};
use crate::tensors::{Queue, locked};

/// A [`Summary`] on its way from the device, from [`Optimizer::summary`]. Later steps do not change it.
pub struct PendingSummary {
    queue: Arc<Queue>,
    failure: Failure,
    /// Empty until the fusion thread has come to the step.
    started: Arc<Mutex<Option<cubestep::Result<cubestep::PendingSummary>>>>,
}

impl Optimizer {
    /// Starts to read the last step's summary, without waiting. Queue the next step before you wait for the
    /// summary, and the device is never idle.
    pub fn summary(&mut self) -> PendingSummary {
        let pending = PendingSummary {
            queue: self.engine.queue.clone(),
            failure: self.engine.failure(),
            started: Arc::default(),
        };
        let started = pending.started.clone();
        self.engine.look(move |optimizer| *locked(&started) = Some(optimizer.summary()));
        pending
    }
}

impl PendingSummary {
    /// Waits for the summary's own step, but not for the device's later work. If a step has
    /// failed and no call has returned its error yet, this one does.
    pub fn wait(self) -> Result<Summary, Error> {
        let summary = self.read();
        self.failure.take().and(summary)
    }

    /// The summary of the last step that was taken. It leaves a failure for the optimizer to
    /// return.
    fn read(&self) -> Result<Summary> {
        if locked(&self.started).is_none() {
            self.queue.wait()?;
        }
        let started = locked(&self.started).take().ok_or_else(Error::failed_input)?;
        Ok(started?.wait()?)
    }
}

impl std::fmt::Debug for PendingSummary {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PendingSummary").finish_non_exhaustive()
    }
}

#[cfg(feature = "train")]
pub(crate) use log::SummaryLog;

#[cfg(feature = "train")]
mod log {
    use std::collections::VecDeque;
    use std::sync::LazyLock;

    use super::{Arc, Mutex, PendingSummary, Result, Summary, locked};

    /// A `Learner`'s metrics are at most a few batches behind its steps.
    const KEPT: usize = 64;

    type Entry = LazyLock<Result<Summary>, Box<dyn FnOnce() -> Result<Summary> + Send>>;

    /// The summaries of a `Learner`'s latest steps, for its metrics.
    #[derive(Default)]
    pub(crate) struct SummaryLog(Mutex<Entries>);

    #[derive(Default)]
    struct Entries {
        is_watched: bool,
        batches: u64,
        /// Each with the number of batches before its step.
        summaries: VecDeque<(u64, Arc<Entry>)>,
    }

    impl SummaryLog {
        /// Turns the log on, and returns the number of batches so far.
        pub fn watch(&self) -> u64 {
            let mut entries = locked(&self.0);
            entries.is_watched = true;
            entries.batches
        }

        pub fn count_batch(&self) {
            locked(&self.0).batches += 1;
        }

        pub fn push(&self, start: impl FnOnce() -> PendingSummary) {
            let Entries { is_watched: true, batches, summaries } = &mut *locked(&self.0) else {
                return;
            };
            let pending = start();
            summaries
                .push_back((*batches, Arc::new(LazyLock::new(Box::new(move || pending.read())))));
            summaries.drain(..summaries.len().saturating_sub(KEPT));
        }

        /// The summary of the step that followed batch number `batch`, counted from 1, if a step did.
        pub fn after(&self, batch: u64) -> Option<Summary> {
            let entry = locked(&self.0).summaries.iter().rfind(|entry| entry.0 == batch)?.1.clone();
            // A failure of the device stops the run at its next step.
            LazyLock::force(&entry).as_ref().ok().copied()
        }
    }
}
