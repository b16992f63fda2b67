//! A step that is recorded once and replayed as a graph.

use std::sync::Arc;

use cubecl::client::{Client, Graph};

use super::Optimizer;
use super::parts::Routed;
use super::schedule::Schedule;
use crate::Buffer;
use crate::error::{Checked, ErrorKind, Result, named};
use crate::launch::{self, Ready};

/// A step on fixed gradient buffers, from [`Optimizer::record`]. It keeps those buffers alive.
pub struct Recording {
    /// First, so that it is dropped while the memory that it points to is still held.
    graph: Option<Graph>,
    layout: u64,
    schedule: Arc<Schedule>,
    /// A view of each allocation that the gradients lie in.
    grads: Vec<Buffer>,
}

impl Recording {
    /// Whether the backend has graphs. If not, a replay is a plain step.
    pub fn is_graph(&self) -> bool {
        self.graph.is_some()
    }
}

impl std::fmt::Debug for Recording {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Recording").field("is_graph", &self.is_graph()).finish_non_exhaustive()
    }
}

impl Optimizer {
    /// Records the [`step`](Self::step) on `grads`, without taking it.
    pub fn record<'a>(
        &mut self,
        grads: impl IntoIterator<Item = impl Into<Option<&'a Buffer>>>,
    ) -> Result<Recording> {
        named("record", || {
            // The warm-up writes partial sums, and the last step's are still due to its report.
            self.parts.forget_schedule();
            let routed = self.route(grads)?;
            self.parts.forget_schedule();
            self.upload_inputs(true)?;
            Ok(Recording {
                graph: launch::when_ready(&self.device, &self.launches(&routed), capture)?,
                layout: self.layout,
                schedule: routed.schedule.clone(),
                grads: routed.grads.iter().map(|&grad| grad.clone()).collect(),
            })
        })
    }

    /// Takes the recorded step, on what its gradient buffers hold now, and with the present settings.
    ///
    /// It gives the same bits as [`step`](Self::step), for less of the host's time. Once a tensor or
    /// a group has been added, it is an error.
    pub fn replay(&mut self, recording: &Recording) -> Result<()> {
        named("replay", || {
            if recording.layout != self.layout {
                return Err(ErrorKind::StaleRecording);
            }
            let routed = Routed {
                schedule: recording.schedule.clone(),
                grads: recording.grads.iter().collect(),
                lent: None,
            };
            let Some(graph) = &recording.graph else {
                return self.run_step(&routed);
            };
            self.upload_inputs(false)?;
            // A graph does not look at its inputs, and would take a failed gradient for data.
            let inputs =
                recording.grads.iter().chain(self.parts.allocations()).chain([&self.loss_scale]);
            self.device.exclusive(|client| {
                client.check(inputs.map(|buffer| buffer.allocation().handle()))?;
                // SAFETY: the recording holds the gradients and the schedule, and the optimizer, whose
                // layout is unchanged, holds the rest. All of it is used on this one stream alone.
                Ok(unsafe { graph.replay() }?)
            })?;
            self.note_step(&routed);
            Ok(())
        })
    }
}

/// Records `launches`, if the backend has graphs. CubeCL needs them to run once beforehand.
fn capture(client: &Client, launches: Ready) -> Checked<Option<Graph>> {
    if client.graph_prepare().is_err() || !client.is_capturing() {
        return Ok(None);
    }
    launches.enqueue();
    client.start_capture()?;
    launches.enqueue();
    Ok(Some(client.stop_capture()?))
}
