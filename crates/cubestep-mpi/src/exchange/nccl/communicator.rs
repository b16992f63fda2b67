//! NCCL's communicator, with a time limit. NCCL itself waits for the other ranks for ever, both in
//! its calls and in its kernels. So a worker makes the calls, and no wait for it is unlimited.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::collective::Collective;
use super::library::Library;
use super::worker::{Place, Request, Stream, Worker, WorkerState};
use crate::error::{Error, Result};

/// How long the worker gets to free the communicator.
const GRACE: Duration = Duration::from_secs(5);

pub(super) struct Communicator {
    shared: Arc<WorkerState>,
    requests: Sender<Request>,
    worker: JoinHandle<()>,
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let thread = std::thread::Builder::new().name("cubestep-nccl".into()).spawn(work);
    thread.map_err(|error| Error::Nccl(error.to_string()))
}

/// Waits for `thread` to end, for at most [`GRACE`]. Returns whether it has ended.
fn has_ended_in_time(thread: &JoinHandle<()>) -> bool {
    let start = Instant::now();
    while !thread.is_finished() && start.elapsed() < GRACE {
        std::thread::sleep(Duration::from_millis(1));
    }
    thread.is_finished()
}

impl Communicator {
    /// Joins the other ranks, in a communicator whose work goes on `stream`.
    pub fn new(
        library: &'static Library,
        stream: Box<dyn Stream>,
        place: Place,
        timeout: Duration,
    ) -> Result<Self> {
        let shared = Arc::new(WorkerState::new(library, stream, timeout));
        let (requests, received) = mpsc::channel();
        let (joined, answer) = mpsc::channel();
        let for_worker = shared.clone();
        let worker = spawn(move || Worker::run(for_worker, place, joined, received))?;
        let communicator = Self { shared, requests, worker };
        communicator.wait_for(&answer)?;
        Ok(communicator)
    }

    /// Fails if the communicator has been given up.
    pub fn check(&self) -> Result {
        self.shared.check()
    }

    /// Queues `collectives`, which all ranks must give alike. A failure gives the communicator up.
    ///
    /// # Safety
    ///
    /// Their memory must last until the stream has run them, and no work on another stream may use
    /// it meanwhile.
    pub unsafe fn queue(&self, collectives: &[Collective]) -> Result {
        self.check()?;
        let (done, answer) = mpsc::channel();
        // If the worker has ended, the request is dropped, and the wait fails.
        drop(self.requests.send(Request::Queue(collectives.to_vec(), done)));
        self.wait_for(&answer)
    }

    fn wait_for(&self, answer: &Receiver<()>) -> Result {
        match answer.recv_timeout(self.shared.timeout) {
            Ok(()) => {}
            Err(RecvTimeoutError::Timeout) => self.abort(Error::Timeout(self.shared.timeout)),
            // The worker has noted the cause.
            Err(RecvTimeoutError::Disconnected) => self.abort(Error::Nccl("it has ended".into())),
        }
        self.check()
    }

    /// Gives the communicator up, and ends the kernels that wait for other ranks.
    pub fn abort(&self, cause: Error) {
        self.shared.give_up(cause);
        if self.stop_worker() {
            return;
        }
        // The worker is blocked within NCCL. Before 2.23 a launch blocks on any communicator, and
        // `NCCL_COMM_BLOCKING=1` makes all calls block. Only another thread's abort ends those.
        let shared = self.shared.clone();
        if let Ok(thread) = spawn(move || shared.free()) {
            has_ended_in_time(&thread);
        }
    }

    /// Returns whether the worker has ended. It frees the communicator first.
    fn stop_worker(&self) -> bool {
        drop(self.requests.send(Request::Stop));
        has_ended_in_time(&self.worker)
    }
}

impl Drop for Communicator {
    /// NCCL may wait for the other ranks here, which need not drop their optimizers at the same
    /// time. The worker is then left behind.
    fn drop(&mut self) {
        self.stop_worker();
    }
}
