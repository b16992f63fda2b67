//! The communicator on a stand-in for NCCL, which hangs or fails where a test tells it to.

use std::cell::RefCell;
use std::ffi::{c_char, c_int};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cubestep_foreign::cudarc::driver::sys::CUstream;

use super::collective::Collective;
use super::communicator::Communicator;
use super::library::{Code, Config, Handle, Id, Library, Operation, Type};
use super::worker::{Event, Place, Stream};
use crate::error::{Error, Result};

/// The limit where a test waits for the timeout.
const SHORT: Duration = Duration::from_secs(1);
const BROADCAST: Collective = Collective::Broadcast { address: 0, bytes: 4, root: 0 };
const REMOTE_ERROR: Code = Code(6);

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    InitStaysInProgress,
    GroupStaysInProgress,
    GroupBlocks,
    GroupFailsLater,
    KernelHangs,
}

struct Mock {
    fault: Fault,
    /// The calls that were made, and "ready" where a call in progress has ended.
    log: Mutex<Vec<&'static str>>,
    /// What the next polls find, from the last to the first. The state in front stays.
    states: Mutex<Vec<Code>>,
    is_aborted: AtomicBool,
}

thread_local!(static BOUND: RefCell<Option<Arc<Mock>>> = const { RefCell::new(None) });

/// The mock whose stream this thread is bound to.
fn bound() -> Arc<Mock> {
    BOUND.with_borrow(|mock| mock.clone().expect("NCCL was called with no GPU bound"))
}

impl Mock {
    fn new(fault: Fault) -> Arc<Self> {
        let states = Mutex::new(vec![Code::SUCCESS]);
        Arc::new(Self { fault, log: Mutex::default(), states, is_aborted: false.into() })
    }

    fn note(&self, call: &'static str) -> Code {
        self.log.lock().unwrap().push(call);
        Code::SUCCESS
    }

    fn log(&self) -> String {
        self.log.lock().unwrap().join(" ")
    }

    /// Starts a call that is in progress for two polls, and then has the state `last`.
    fn start(&self, last: Code) -> Code {
        *self.states.lock().unwrap() = vec![last, Code::IN_PROGRESS, Code::IN_PROGRESS];
        Code::IN_PROGRESS
    }

    fn wait_for_abort(&self) {
        while !self.is_aborted.load(SeqCst) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Stream for Arc<Mock> {
    fn bind(&self) -> Result {
        BOUND.set(Some(self.clone()));
        Ok(())
    }

    fn raw(&self) -> CUstream {
        std::ptr::null_mut()
    }

    fn record(&self) -> Result<Event> {
        let _ = self.note("record");
        let has_come = self.fault != Fault::KernelHangs;
        Ok(Box::new(move || Ok(has_come)))
    }
}

unsafe extern "C" fn init(handle: *mut Handle, _: c_int, _: Id, _: c_int) -> Code {
    // SAFETY: the caller passes a place for the handle.
    unsafe { *handle = Handle(std::ptr::dangling_mut()) };
    bound().note("init")
}

unsafe extern "C" fn init_with(
    handle: *mut Handle,
    count: c_int,
    id: Id,
    own: c_int,
    config: *mut Config,
) -> Code {
    // SAFETY: a config begins with its size, its magic number, its version and `blocking`.
    let header = unsafe { (*config.cast::<usize>(), *config.cast::<[u32; 3]>().byte_add(8)) };
    if header != (24, [0xcafe_beef, 21_400, 0]) {
        return Code(4);
    }
    // SAFETY: the caller passes a place for the handle.
    let _ = unsafe { init(handle, count, id, own) };
    let mock = bound();
    let hangs = mock.fault == Fault::InitStaysInProgress;
    mock.start(if hangs { Code::IN_PROGRESS } else { Code::SUCCESS })
}

extern "C" fn end_group() -> Code {
    let mock = bound();
    let _ = mock.note("group");
    match mock.fault {
        Fault::GroupStaysInProgress => mock.start(Code::IN_PROGRESS),
        Fault::GroupFailsLater => mock.start(REMOTE_ERROR),
        Fault::GroupBlocks => {
            mock.wait_for_abort();
            REMOTE_ERROR
        }
        _ => mock.start(Code::SUCCESS),
    }
}

extern "C" fn state(_: Handle, state: &mut Code) -> Code {
    let mock = bound();
    if mock.is_aborted.load(SeqCst) {
        return mock.note("use-after-free");
    }
    let mut states = mock.states.lock().unwrap();
    *state = states[states.len() - 1];
    if states.len() > 1 {
        states.pop();
        if states[..] == [Code::SUCCESS] {
            return mock.note("ready");
        }
    }
    Code::SUCCESS
}

extern "C" fn abort(_: Handle) -> Code {
    let mock = bound();
    let code = mock.note("abort");
    mock.is_aborted.store(true, SeqCst);
    code
}

/// Defines functions that ignore their arguments.
macro_rules! constant {
    ($($name:ident($($argument:ty),*) -> $result:ty = $value:expr;)*) => {
        $(extern "C" fn $name($(_: $argument),*) -> $result {
            $value
        })*
    };
}

constant! {
    version(&mut c_int) -> Code = Code::SUCCESS;
    error_text(c_int) -> *const c_char = c"remote error".as_ptr();
    last_error(Handle) -> *const c_char = c"Connection closed by peer\n".as_ptr();
    new_id(&mut Id) -> Code = Code::SUCCESS;
    destroy(Handle) -> Code = bound().note("destroy");
    start_group() -> Code = Code::SUCCESS;
    reduce(u64, u64, usize, Type, Operation, c_int, Handle, CUstream) -> Code = Code::SUCCESS;
    broadcast(u64, u64, usize, Type, c_int, Handle, CUstream) -> Code = Code::SUCCESS;
    all_gather(u64, u64, usize, Type, Handle, CUstream) -> Code = Code::SUCCESS;
}

const NEW: Library = Library {
    version,
    error_text,
    new_id,
    init,
    destroy,
    abort,
    state,
    start_group,
    end_group,
    reduce,
    broadcast,
    all_gather,
    last_error: Some(last_error),
    init_with: Some(init_with),
};

/// NCCL 2.10.
const OLD: Library = Library { last_error: None, init_with: None, ..NEW };

fn open(library: &'static Library, mock: &Arc<Mock>, timeout: Duration) -> Result<Communicator> {
    let place = Place { id: Id([0; 128]), own: 0, count: 2 };
    Communicator::new(library, Box::new(mock.clone()), place, timeout)
}

fn send(communicator: &Communicator, count: usize) -> Result {
    // SAFETY: the mock touches no memory.
    unsafe { communicator.queue(&vec![BROADCAST; count]) }
}

#[test]
fn nothing_follows_a_call_that_is_in_progress() -> Result {
    let mock = Mock::new(Fault::None);
    send(&open(&NEW, &mock, Duration::MAX)?, 1025)?;
    assert_eq!(mock.log(), "init ready group ready group ready record destroy");
    Ok(())
}

#[test]
fn a_rank_that_never_joins_is_a_timeout() {
    let mock = Mock::new(Fault::InitStaysInProgress);
    assert!(matches!(open(&NEW, &mock, SHORT), Err(Error::Timeout(SHORT))));
    assert_eq!(mock.log(), "init abort");
}

#[test]
fn a_call_that_never_ends_is_a_timeout() -> Result {
    let cases = [
        (&NEW, Fault::GroupStaysInProgress, "init ready group abort"),
        (&OLD, Fault::GroupBlocks, "init group abort"),
    ];
    for (library, fault, calls) in cases {
        let mock = Mock::new(fault);
        let communicator = open(library, &mock, SHORT)?;
        assert!(matches!(send(&communicator, 1), Err(Error::Timeout(SHORT))));
        assert!(matches!(send(&communicator, 1), Err(Error::Timeout(SHORT))));
        drop(communicator);
        assert_eq!(mock.log(), calls);
    }
    Ok(())
}

#[test]
fn a_kernel_that_never_ends_is_aborted_with_no_further_call() -> Result {
    let mock = Mock::new(Fault::KernelHangs);
    let communicator = open(&NEW, &mock, SHORT)?;
    send(&communicator, 1)?;
    mock.wait_for_abort();
    assert!(matches!(communicator.check(), Err(Error::Timeout(SHORT))));
    Ok(())
}

#[test]
fn a_failure_gives_nccls_own_warning() -> Result {
    let cases = [
        (&NEW, "NCCL: remote error; its last warning was: Connection closed by peer"),
        (&OLD, "NCCL: remote error; NCCL_DEBUG=WARN prints the cause"),
    ];
    for (library, message) in cases {
        let mock = Mock::new(Fault::GroupFailsLater);
        let communicator = open(library, &mock, Duration::MAX)?;
        assert_eq!(send(&communicator, 1).unwrap_err().to_string(), message);
        assert!(mock.log().ends_with("group abort"));
    }
    Ok(())
}
