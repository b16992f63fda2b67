//! The graphs that are captured through CubeCL's calls.

use cubecl_environment::stream::StreamId;
use cubecl_runtime::id::GraphId;
use cubecl_server::server::StreamCaptureState;
use rustc_hash::FxHashMap;

use super::engine::{Graphs, Outcome, Replay};

pub(super) struct Recorder {
    /// Every client can see this state.
    state: StreamCaptureState,
    /// Why some work is missing from the graph that is being captured.
    failure: Option<String>,
    graphs: FxHashMap<GraphId, Replay>,
}

impl Recorder {
    pub fn new(state: StreamCaptureState) -> Self {
        Self { state, failure: None, graphs: FxHashMap::default() }
    }

    pub fn prepare(&mut self, engine: &dyn Graphs, stream: StreamId) -> Outcome {
        if engine.is_capturing() {
            return Err("the stream is capturing a graph already".into());
        }
        Ok(self.state.prepare(stream)?)
    }

    pub fn begin(&mut self, engine: &dyn Graphs) -> Outcome {
        self.state.begin()?;
        self.failure = None;
        engine.begin().inspect_err(|_| self.state.abort())
    }

    /// Notes the outcome of some work, without which a graph would be wrong.
    pub fn note<T>(&mut self, outcome: &Outcome<T>) {
        if let (Err(error), true) = (outcome, self.state.is_recording()) {
            self.failure.get_or_insert_with(|| error.to_string());
        }
    }

    /// Ends the capture, even if it was only prepared.
    pub fn end(&mut self, engine: &dyn Graphs) -> Outcome<GraphId> {
        let was_recording = self.state.is_recording();
        self.state.abort();
        if !was_recording {
            return Err("no graph is being captured".into());
        }
        let replay = engine.end()?;
        if let Some(failure) = self.failure.take() {
            return Err(failure.into());
        }
        let id = GraphId::new();
        self.graphs.insert(id, replay);
        Ok(id)
    }

    pub fn replay(&self, graph: GraphId) -> Outcome {
        self.graphs.get(&graph).ok_or("the graph is gone")?()
    }

    pub fn destroy(&mut self, graph: GraphId) {
        self.graphs.remove(&graph);
    }
}
