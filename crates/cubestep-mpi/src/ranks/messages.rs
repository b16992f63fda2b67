//! MPI's collectives, each with a time limit.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use mpi::collective::SystemOperation;
use mpi::ffi;
use mpi::raw::FromRaw;
use mpi::topology::SimpleCommunicator;
use mpi::traits::*;

use crate::error::{Error, Result};

/// How long a rank waits for the others, and whether it has given up.
struct Patience {
    timeout: Option<Duration>,
    has_ended: OnceLock<Duration>,
}

impl Patience {
    fn check(&self) -> Result {
        self.has_ended.get().map_or(Ok(()), |&timeout| Err(Error::Timeout(timeout)))
    }

    fn give_up(&self, timeout: Duration) {
        self.has_ended.get_or_init(|| {
            abort_in_place_of_finalizing();
            timeout
        });
    }

    /// Starts a request on `buffers`, and waits for its end. A collective cannot be cancelled, so after a timeout the
    /// buffers are leaked.
    ///
    /// # Safety
    ///
    /// `start` must set the request, which may use only heap memory that `buffers` own.
    unsafe fn complete<B>(
        &self,
        mut buffers: B,
        start: impl FnOnce(&mut B, &mut ffi::MPI_Request) -> c_int,
    ) -> Result<B> {
        self.check()?;
        // SAFETY: MPI's constants never change.
        let (mut request, ignore) = unsafe { (ffi::RSMPI_REQUEST_NULL, ffi::RSMPI_STATUS_IGNORE) };
        let mut code = start(&mut buffers, &mut request);
        let mut has_ended = 0;
        let begin = Instant::now();
        while code == 0 {
            // SAFETY: the request has been started.
            code = unsafe { ffi::MPI_Test(&mut request, &mut has_ended, ignore) };
            match (begin.elapsed(), self.timeout) {
                _ if code == 0 && has_ended != 0 => return Ok(buffers),
                (waited, Some(timeout)) if waited > timeout => break,
                // MPI moves data only while it is asked, so only a long wait sleeps.
                (waited, _) if waited.as_secs() > 0 => {
                    std::thread::sleep(Duration::from_micros(100))
                }
                _ => std::thread::yield_now(),
            }
        }
        // Where MPI returns its errors, they mean that a rank is gone.
        std::mem::forget(buffers);
        let waited = self.timeout.filter(|_| code == 0).unwrap_or(begin.elapsed());
        self.give_up(waited);
        Err(Error::Timeout(waited))
    }
}

/// `MPI_Finalize` would wait for the absent rank for ever. It begins by deleting the attributes of `MPI_COMM_SELF`.
fn abort_in_place_of_finalizing() {
    unsafe extern "C" fn abort(
        _: ffi::MPI_Comm,
        _: c_int,
        _: *mut c_void,
        _: *mut c_void,
    ) -> c_int {
        eprintln!("cubestep: a rank did not answer within the timeout, so the job is aborted");
        // SAFETY: MPI still works while it deletes these attributes.
        unsafe { ffi::MPI_Abort(ffi::RSMPI_COMM_WORLD, 1) }
    }
    unsafe extern "C" fn never_copy(
        _: ffi::MPI_Comm,
        _: c_int,
        _: *mut c_void,
        _: *mut c_void,
        _: *mut c_void,
        is_copied: *mut c_int,
    ) -> c_int {
        // SAFETY: MPI passes the address of its flag.
        unsafe { *is_copied = 0 };
        0
    }
    let mut key = 0;
    // SAFETY: the attribute has no value that a callback could use.
    unsafe {
        ffi::MPI_Comm_create_keyval(Some(never_copy), Some(abort), &mut key, std::ptr::null_mut());
        ffi::MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, std::ptr::null_mut());
    }
}

fn datatype<T: Equivalence>() -> ffi::MPI_Datatype {
    T::equivalent_datatype().as_raw()
}

/// A communicator of our own, so that our messages never meet the caller's. All ranks must give equal lengths, which
/// fit an `int`.
pub(crate) struct Messages {
    communicator: ManuallyDrop<SimpleCommunicator>,
    patience: Patience,
}

impl Messages {
    pub fn new(communicator: &impl Communicator, timeout: Option<Duration>) -> Result<Self> {
        let patience = Patience { timeout, has_ended: OnceLock::new() };
        let old = communicator.as_raw();
        // SAFETY: the request writes only the box, which then holds a communicator that nothing else has.
        let new = unsafe {
            let new = patience.complete(Box::new(old), |new, request| {
                ffi::MPI_Comm_idup(old, &mut **new, request)
            })?;
            SimpleCommunicator::from_raw(*new)
        };
        Ok(Self { communicator: ManuallyDrop::new(new), patience })
    }

    pub fn own(&self) -> usize {
        self.communicator.rank() as usize
    }

    pub fn count(&self) -> usize {
        self.communicator.size() as usize
    }

    /// `outcome`. If it is a timeout, all later messages are refused.
    pub fn noting<T>(&self, outcome: Result<T>) -> Result<T> {
        if let Err(Error::Timeout(timeout)) = outcome {
            self.patience.give_up(timeout);
        }
        outcome
    }

    /// The `values` of rank `root`.
    pub fn broadcast<T: Equivalence>(&self, root: usize, values: Vec<T>) -> Result<Vec<T>> {
        let len = values.len() as c_int;
        let ranks = self.communicator.as_raw();
        // SAFETY: the request uses only the vector's elements.
        unsafe {
            self.patience.complete(values, |values, request| {
                ffi::MPI_Ibcast(
                    values.as_mut_ptr().cast(),
                    len,
                    datatype::<T>(),
                    root as c_int,
                    ranks,
                    request,
                )
            })
        }
    }

    /// Sends `values`, and receives `len` values, by a request that takes the two addresses.
    ///
    /// # Safety
    ///
    /// The request must stay within the two lengths.
    unsafe fn trade<T: Default + Clone>(
        &self,
        values: Vec<T>,
        len: usize,
        start: impl FnOnce(*const c_void, *mut c_void, ffi::MPI_Comm, &mut ffi::MPI_Request) -> c_int,
    ) -> Result<Vec<T>> {
        // Two empty vectors would have one address, which MPICH refuses.
        let buffers = (values, vec![T::default(); len.max(1)]);
        // SAFETY: the caller has promised that the request uses only the vectors' elements.
        let (_, mut received) = unsafe {
            self.patience.complete(buffers, |(sent, received), request| {
                start(
                    sent.as_ptr().cast(),
                    received.as_mut_ptr().cast(),
                    self.communicator.as_raw(),
                    request,
                )
            })
        }?;
        received.truncate(len);
        Ok(received)
    }

    /// `operation` over the ranks, for each of `values`.
    pub fn reduce<T: Equivalence + Default + Clone>(
        &self,
        values: Vec<T>,
        operation: SystemOperation,
    ) -> Result<Vec<T>> {
        let len = values.len();
        // SAFETY: it sends and receives `len` values.
        unsafe {
            self.trade(values, len, |sent, received, ranks, request| {
                ffi::MPI_Iallreduce(
                    sent,
                    received,
                    len as c_int,
                    datatype::<T>(),
                    operation.as_raw(),
                    ranks,
                    request,
                )
            })
        }
    }

    /// The sum over the ranks of our block of `blocks`, which has a block for each rank.
    pub fn reduce_scatter(&self, blocks: Vec<f32>) -> Result<Vec<f32>> {
        let len = blocks.len() / self.count();
        let sum = SystemOperation::sum().as_raw();
        // SAFETY: it sends `len` values for each rank, and receives `len` values.
        unsafe {
            self.trade(blocks, len, |sent, received, ranks, request| {
                ffi::MPI_Ireduce_scatter_block(
                    sent,
                    received,
                    len as c_int,
                    datatype::<f32>(),
                    sum,
                    ranks,
                    request,
                )
            })
        }
    }

    /// Each rank's `values`, in the ranks' order.
    pub fn gather<T: Equivalence + Default + Clone>(&self, values: Vec<T>) -> Result<Vec<T>> {
        let len = values.len() as c_int;
        let all = values.len() * self.count();
        // SAFETY: it sends `len` values, and receives as many from each rank.
        unsafe {
            self.trade(values, all, |sent, received, ranks, request| {
                ffi::MPI_Iallgather(
                    sent,
                    len,
                    datatype::<T>(),
                    received,
                    len,
                    datatype::<T>(),
                    ranks,
                    request,
                )
            })
        }
    }
}

impl Drop for Messages {
    /// Freeing a communicator is collective too.
    fn drop(&mut self) {
        if self.patience.check().is_ok() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.communicator) }
        }
    }
}
