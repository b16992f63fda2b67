//! NCCL's communicator, with a time limit. NCCL's kernels wait for the other ranks for ever, so a thread watches them.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use cubestep::Buffer;
use cubestep_foreign::CudaDevice;
use cubestep_foreign::cudarc::driver::{CudaEvent, CudaStream, sys::CUstream};

use super::bridge::driver;
use super::library::{Code, Handle, Id, Library, Operation, Type};
use crate::error::{Error, Result};
use crate::ranks::Ranks;

/// One collective, in place at `address`.
#[derive(Clone, Copy)]
pub(super) enum Collective {
    Reduce {
        address: u64,
        len: usize,
        of: Type,
        by: Operation,
        root: usize,
    },
    Broadcast {
        address: u64,
        bytes: usize,
        root: usize,
    },
    /// `own` lies among the blocks at `address`.
    Gather {
        address: u64,
        own: u64,
        bytes: usize,
    },
}

/// Why a communicator was given up.
enum End {
    Timeout,
    Failure(String),
}

struct Shared {
    library: &'static Library,
    handle: Mutex<Result<Handle, End>>,
    stream: Arc<CudaStream>,
    timeout: Duration,
}

pub(super) struct Communicator {
    shared: Arc<Shared>,
    /// Takes an event for the end of each batch of collectives.
    watcher: Sender<CudaEvent>,
}

/// Runs `work` on a thread of its own, which is left behind after `timeout`.
fn within<T: Send + 'static>(
    timeout: Duration,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    spawn(move || drop(sender.send(work())))?;
    receiver.recv_timeout(timeout).map_err(|_| Error::Timeout(timeout))?
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result {
    let thread = std::thread::Builder::new().name("cubestep-nccl".into()).spawn(work);
    thread.map(drop).map_err(|error| Error::Nccl(error.to_string()))
}

impl Collective {
    /// # Safety
    ///
    /// As for [`Communicator::queue`].
    unsafe fn queue(self, nccl: &Library, handle: Handle, stream: CUstream) -> Code {
        // SAFETY: the caller makes the same promise.
        unsafe {
            match self {
                Self::Reduce { address, len, of, by, root } => {
                    (nccl.reduce)(address, address, len, of, by, root as i32, handle, stream)
                }
                Self::Broadcast { address, bytes, root } => {
                    (nccl.broadcast)(address, address, bytes, Type::U8, root as i32, handle, stream)
                }
                Self::Gather { address, own, bytes } => {
                    (nccl.all_gather)(own, address, bytes, Type::U8, handle, stream)
                }
            }
        }
    }
}

impl Shared {
    fn handle(&self) -> MutexGuard<'_, Result<Handle, End>> {
        self.handle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn error(&self, end: &End) -> Error {
        match end {
            End::Timeout => Error::Timeout(self.timeout),
            End::Failure(reason) => Error::Nccl(reason.clone()),
        }
    }

    /// Ends the kernels that wait. The stream then goes on with whatever their buffers hold.
    fn abort(&self, end: End) {
        let mut state = self.handle();
        if let Ok(handle) = *state {
            *state = Err(end);
            drop((state, self.stream.context().bind_to_thread()));
            // SAFETY: no call can reach the handle any more.
            let _ = unsafe { (self.library.abort)(handle) };
        }
    }

    /// Whether `event` has come, or why it never will.
    fn poll(&self, event: &CudaEvent) -> Result<bool> {
        let (state, mut code) = (self.handle(), Code(0));
        let handle = *state.as_ref().map_err(|end| self.error(end))?;
        // SAFETY: the lock keeps the handle.
        self.library.check(unsafe { (self.library.late_error)(handle, &mut code) })?;
        self.library.check(code)?;
        self.stream
            .context()
            .bind_to_thread()
            .and_then(|()| event.try_is_complete())
            .map_err(driver)
    }

    fn watch(&self, events: Receiver<CudaEvent>) {
        for event in events {
            let start = Instant::now();
            loop {
                match self.poll(&event) {
                    Ok(true) => break,
                    Ok(false) if start.elapsed() > self.timeout => return self.abort(End::Timeout),
                    Ok(false) => std::thread::sleep(Duration::from_millis(20)),
                    Err(error) => return self.abort(End::Failure(error.to_string())),
                }
            }
        }
    }
}

impl Communicator {
    /// A communicator whose work goes on the stream of `device`.
    pub fn new(
        ranks: &Ranks,
        library: &'static Library,
        device: &CudaDevice,
        timeout: Duration,
    ) -> Result<Self> {
        let (mut id, own, count) = (Id([0; 128]), ranks.own(), ranks.count());
        let made = match own {
            // SAFETY: the call writes the id.
            0 => library.check(unsafe { (library.new_id)(&mut id) }),
            _ => Ok(()),
        };
        let scratch =
            ranks.all_succeed(made.and_then(|()| Ok(Buffer::zeros(device.device(), count)?)))?;
        let received = ranks.broadcast(0, id.0.to_vec())?;
        id.0.copy_from_slice(&received);
        let (stream, address) = (device.stream().clone(), device.pointer(&scratch).map_err(driver));
        let handle = within(timeout, move || {
            let (mut handle, address, _kept) = (Handle(std::ptr::null_mut()), address?, scratch);
            stream.context().bind_to_thread().map_err(driver)?;
            // SAFETY: the call writes the handle.
            library.check(unsafe { (library.init)(&mut handle, count as i32, id, own as i32) })?;
            // NCCL connects the ranks in the first use of each collective, and blocks the host until all have come.
            let first_uses = [
                Collective::Reduce { address, len: 1, of: Type::F32, by: Operation::Sum, root: 0 },
                Collective::Broadcast { address, bytes: 4, root: 0 },
                Collective::Gather { address, own: address + 4 * own as u64, bytes: 4 },
            ];
            for collective in first_uses {
                // SAFETY: the scratch memory has a word for each rank, and is kept until the stream is idle.
                library.check(unsafe { collective.queue(library, handle, stream.cu_stream()) })?;
            }
            stream.synchronize().map_err(driver).map(|()| handle)
        })?;
        let shared = Arc::new(Shared {
            library,
            handle: Mutex::new(Ok(handle)),
            stream: device.stream().clone(),
            timeout,
        });
        let ((watcher, events), watched) = (mpsc::channel(), shared.clone());
        spawn(move || watched.watch(events))?;
        Ok(Self { shared, watcher })
    }

    pub fn check(&self) -> Result {
        self.shared.handle().as_ref().map(drop).map_err(|end| self.shared.error(end))
    }

    /// Queues `collectives`, which all ranks must give alike. A failure gives the communicator up.
    ///
    /// # Safety
    ///
    /// Their memory must last until the stream has run them, and no work on another stream may use it meanwhile.
    pub unsafe fn queue(&self, collectives: &[Collective]) -> Result {
        /// Old versions of NCCL limit the calls in a group.
        const IN_GROUP: usize = 1024;
        let Shared { library, stream, .. } = &*self.shared;
        let queued = self.shared.handle().as_ref().map_err(|end| self.shared.error(end)).and_then(
            |&handle| {
                stream.context().bind_to_thread().map_err(driver)?;
                for group in collectives.chunks(IN_GROUP) {
                    // SAFETY: the lock keeps the handle, and the caller has promised the memory.
                    unsafe {
                        library.check((library.start_group)())?;
                        let added = group.iter().try_for_each(|one| {
                            library.check(one.queue(library, handle, stream.cu_stream()))
                        });
                        added.and(library.check((library.end_group)()))?;
                    }
                }
                stream.record_event(None).map_err(driver)
            },
        );
        let end = queued.inspect_err(|error| self.abort(error))?;
        self.watcher.send(end).or_else(|_| self.check())
    }

    pub fn abort(&self, reason: &impl ToString) {
        self.shared.abort(End::Failure(reason.to_string()));
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        let state = std::mem::replace(
            &mut *self.shared.handle(),
            Err(End::Failure("it was dropped".into())),
        );
        let (Ok(handle), shared) = (state, self.shared.clone()) else { return };
        // NCCL may wait for the other ranks here, which need not drop their optimizers at the same time.
        drop(within(Duration::from_secs(5), move || {
            shared.stream.context().bind_to_thread().map_err(driver)?;
            // SAFETY: no call can reach the handle any more.
            shared.library.check(unsafe { (shared.library.destroy)(handle) })
        }));
    }
}
