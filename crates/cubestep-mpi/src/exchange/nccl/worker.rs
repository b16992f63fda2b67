//! The thread that makes a communicator's calls, and watches its kernels.
//!
//! The communicator is non-blocking, so this thread is free to abort it when the time is up. One
//! thread makes all the calls, from the first to the last, because NCCL keeps a call that is in
//! progress in the memory of the calling thread.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use cubestep_foreign::cudarc::driver::sys::CUstream;

use super::collective::Collective;
use super::library::{Code, Config, Handle, Id, Library};
use crate::error::{Error, Result};

/// Old versions of NCCL limit the calls in a group.
const IN_GROUP: usize = 1024;

/// How often the kernels that are under way are looked at.
const WATCH_INTERVAL: Duration = Duration::from_millis(20);

/// Tells whether a stream has run the work that was queued before the event.
pub(super) type Event = Box<dyn Fn() -> Result<bool>>;

/// The stream that the collectives go on.
pub(super) trait Stream: Send + Sync {
    /// Makes the stream's GPU that of the calling thread.
    fn bind(&self) -> Result;
    fn raw(&self) -> CUstream;
    fn record(&self) -> Result<Event>;
}

/// This rank's place in a communicator.
pub(super) struct Place {
    pub id: Id,
    pub own: usize,
    pub count: usize,
}

pub(super) enum Request {
    /// The sender gets a message once the collectives are on the stream. A failure drops it.
    Queue(Vec<Collective>, Sender<()>),
    Stop,
}

/// Why a communicator was given up.
enum End {
    Timeout,
    Failure(String),
}

/// What the worker shares with the communicator's owner.
pub(super) struct WorkerState {
    library: &'static Library,
    stream: Box<dyn Stream>,
    pub timeout: Duration,
    end: OnceLock<End>,
    /// The handle, until a thread takes it to free it. The lock is never held across a call.
    unfreed: Mutex<Option<Handle>>,
}

impl WorkerState {
    pub fn new(library: &'static Library, stream: Box<dyn Stream>, timeout: Duration) -> Self {
        Self { library, stream, timeout, end: OnceLock::new(), unfreed: Mutex::new(None) }
    }

    /// Fails if the communicator has been given up.
    pub fn check(&self) -> Result {
        match self.end.get() {
            None => Ok(()),
            Some(End::Timeout) => Err(Error::Timeout(self.timeout)),
            Some(End::Failure(reason)) => Err(Error::Nccl(reason.clone())),
        }
    }

    /// Gives the communicator up. The first cause is the one that is kept.
    pub fn give_up(&self, cause: Error) {
        self.end.get_or_init(|| match cause {
            Error::Timeout(_) => End::Timeout,
            Error::Nccl(reason) => End::Failure(reason),
            other => End::Failure(other.to_string()),
        });
    }

    /// Frees the handle, unless another thread has. If the communicator has been given up, that
    /// ends the kernels that wait, and the stream goes on with whatever their buffers hold.
    pub fn free(&self) {
        let Some(handle) = self.replace_handle(None) else { return };
        drop(self.stream.bind());
        let free = if self.end.get().is_some() { self.library.abort } else { self.library.destroy };
        // SAFETY: only one thread gets the handle, and the worker starts no further call on it.
        // Both functions block, on a non-blocking communicator too.
        let _ = unsafe { free(handle) };
    }

    fn replace_handle(&self, handle: Option<Handle>) -> Option<Handle> {
        std::mem::replace(&mut *self.unfreed.lock().unwrap_or_else(PoisonError::into_inner), handle)
    }
}

pub(super) struct Worker {
    shared: Arc<WorkerState>,
    /// Old versions of NCCL read this place while they connect, so the worker must not move.
    handle: Handle,
    /// The end of each batch of collectives that the stream has yet to run.
    pending: VecDeque<Event>,
    /// When the first of `pending` became the first.
    waiting_since: Instant,
}

impl Worker {
    /// Joins the other ranks, says so to `joined`, and serves `requests` until a stop or a failure.
    pub fn run(
        shared: Arc<WorkerState>,
        place: Place,
        joined: Sender<()>,
        requests: Receiver<Request>,
    ) {
        let mut worker = Self {
            shared,
            handle: Handle::NULL,
            pending: VecDeque::new(),
            waiting_since: Instant::now(),
        };
        let outcome = worker.join(place);
        if worker.answer(outcome, joined) {
            worker.serve(&requests);
        }
        worker.shared.free();
    }

    /// Passes `outcome` on to the owner, and returns whether the work can go on.
    fn answer(&self, outcome: Result, done: Sender<()>) -> bool {
        match outcome {
            Ok(()) => done.send(()).is_ok(),
            Err(error) => {
                self.shared.give_up(error);
                false
            }
        }
    }

    fn join(&mut self, Place { id, own, count }: Place) -> Result {
        let library = self.shared.library;
        self.shared.stream.bind()?;
        let mut config = Config::NON_BLOCKING;
        let handle = &raw mut self.handle;
        // SAFETY: the call writes the handle, and copies the id and the config.
        let code = unsafe {
            match library.init_with {
                Some(init_with) => init_with(handle, count as c_int, id, own as c_int, &mut config),
                None => (library.init)(handle, count as c_int, id, own as c_int),
            }
        };
        // A call that fails may leave a handle too, which must be aborted.
        if !self.handle.0.is_null() {
            self.shared.replace_handle(Some(self.handle));
        }
        library.check(code)?;
        self.finish_call()
    }

    fn serve(&mut self, requests: &Receiver<Request>) {
        loop {
            let patience = if self.pending.is_empty() { Duration::MAX } else { WATCH_INTERVAL };
            match requests.recv_timeout(patience) {
                Ok(Request::Queue(collectives, done)) => {
                    let outcome = self.queue(&collectives);
                    if !self.answer(outcome, done) {
                        return;
                    }
                }
                Err(RecvTimeoutError::Timeout) => {
                    if let Err(error) = self.watch() {
                        return self.shared.give_up(error);
                    }
                }
                Ok(Request::Stop) | Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn queue(&mut self, collectives: &[Collective]) -> Result {
        let library = self.shared.library;
        let stream = self.shared.stream.raw();
        for group in collectives.chunks(IN_GROUP) {
            self.shared.check()?;
            self.shared.stream.bind()?;
            // SAFETY: the handle lives until the communicator is given up, and the request's sender
            // has promised the memory.
            unsafe {
                library.check((library.start_group)())?;
                let added = group.iter().try_for_each(|collective| {
                    library.check(collective.queue(library, self.handle, stream))
                });
                let ended = library.check((library.end_group)());
                added.and(ended)?;
            }
            self.finish_call()?;
        }
        if self.pending.is_empty() {
            self.waiting_since = Instant::now();
        }
        self.pending.push_back(self.shared.stream.record()?);
        Ok(())
    }

    /// Waits until NCCL has ended the last call. Until then the call's kernels may not be on the
    /// stream, and NCCL refuses further calls. The owner gives up if this takes too long.
    fn finish_call(&mut self) -> Result {
        let start = Instant::now();
        while self.watch()? == Code::IN_PROGRESS {
            // A launch takes some microseconds, and connecting takes seconds.
            if start.elapsed() < Duration::from_millis(5) {
                std::thread::yield_now();
            } else {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
        Ok(())
    }

    /// The communicator's state. It is an error if NCCL has failed, if a batch has waited too long
    /// for the other ranks, or if the owner has given up.
    fn watch(&mut self) -> Result<Code> {
        let library = self.shared.library;
        self.shared.check()?;
        let mut state = Code::SUCCESS;
        // SAFETY: the handle lives until the communicator is given up.
        library.check(unsafe { (library.state)(self.handle, &mut state) })?;
        library.check(state)?;
        while let Some(has_come) = self.pending.front() {
            if has_come()? {
                self.pending.pop_front();
                self.waiting_since = Instant::now();
            } else if self.waiting_since.elapsed() > self.shared.timeout {
                return Err(Error::Timeout(self.shared.timeout));
            } else {
                break;
            }
        }
        Ok(state)
    }
}
