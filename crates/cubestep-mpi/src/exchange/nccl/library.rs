//! The few functions of NCCL that the exchange calls.
//!
//! cudarc's loader would miss `libnccl.so.2`, which is the only name that NCCL has without its development files.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::sync::LazyLock;

use cubestep_foreign::cudarc::driver::sys::CUstream;

use crate::error::{Error, Result};

/// `ncclComm_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Handle(pub *mut c_void);

impl Handle {
    pub const NULL: Self = Self(std::ptr::null_mut());
}

// SAFETY: any thread may use a communicator, one at a time.
unsafe impl Send for Handle {}

/// `ncclUniqueId`.
#[repr(C)]
pub(super) struct Id(pub [u8; 128]);

/// `ncclDataType_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) enum Type {
    U8 = 1,
    F16 = 6,
    F32 = 7,
    Bf16 = 9,
}

/// `ncclRedOp_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) enum Operation {
    Sum = 0,
    Mean = 4,
}

/// `ncclResult_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub(super) struct Code(pub c_int);

impl Code {
    pub const SUCCESS: Self = Self(0);
    /// A non-blocking communicator goes on with the call on a thread of NCCL's.
    pub const IN_PROGRESS: Self = Self(7);
}

/// `ncclConfig_t` as NCCL 2.14 has it. Later versions copy `size` bytes over their defaults, and
/// ignore the fields that are newer than `version`.
#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    /// Padding in 2.14, and `cgaClusterSize` from 2.17.
    unset: c_int,
}

impl Config {
    pub const NON_BLOCKING: Self = Self {
        size: size_of::<Self>(),
        magic: 0xcafe_beef,
        version: 21_400,
        blocking: 0,
        unset: c_int::MIN,
    };
}

macro_rules! functions {
    (
        required { $($field:ident = $name:literal $signature:ty;)* }
        optional { $($newer:ident = $newer_name:literal $newer_signature:ty;)* }
    ) => {
        pub(super) struct Library {
            $(pub $field: $signature,)*
            $(pub $newer: Option<$newer_signature>,)*
        }

        /// # Safety
        ///
        /// The library must be NCCL's.
        unsafe fn functions(library: libloading::Library) -> Result<Library, libloading::Error> {
            // The functions must stay loaded.
            let library = ManuallyDrop::new(library);
            // SAFETY: the signatures are those of `nccl.h`.
            Ok(unsafe {
                Library {
                    $($field: *library.get($name)?,)*
                    $($newer: library.get($newer_name).ok().map(|symbol| *symbol),)*
                }
            })
        }
    };
}

// A device's pointer is a `u64`.
functions! {
    required {
        version = b"ncclGetVersion" unsafe extern "C" fn(&mut c_int) -> Code;
        error_text = b"ncclGetErrorString" unsafe extern "C" fn(c_int) -> *const c_char;
        new_id = b"ncclGetUniqueId" unsafe extern "C" fn(&mut Id) -> Code;
        init = b"ncclCommInitRank" unsafe extern "C" fn(*mut Handle, c_int, Id, c_int) -> Code;
        destroy = b"ncclCommDestroy" unsafe extern "C" fn(Handle) -> Code;
        abort = b"ncclCommAbort" unsafe extern "C" fn(Handle) -> Code;
        state = b"ncclCommGetAsyncError" unsafe extern "C" fn(Handle, &mut Code) -> Code;
        start_group = b"ncclGroupStart" unsafe extern "C" fn() -> Code;
        end_group = b"ncclGroupEnd" unsafe extern "C" fn() -> Code;
        reduce = b"ncclReduce"
            unsafe extern "C" fn(u64, u64, usize, Type, Operation, c_int, Handle, CUstream) -> Code;
        broadcast = b"ncclBroadcast"
            unsafe extern "C" fn(u64, u64, usize, Type, c_int, Handle, CUstream) -> Code;
        all_gather = b"ncclAllGather"
            unsafe extern "C" fn(u64, u64, usize, Type, Handle, CUstream) -> Code;
    }
    optional {
        // From 2.13.
        last_error = b"ncclGetLastError" unsafe extern "C" fn(Handle) -> *const c_char;
        // From 2.14.
        init_with = b"ncclCommInitRankConfig"
            unsafe extern "C" fn(*mut Handle, c_int, Id, c_int, *mut Config) -> Code;
    }
}

impl Library {
    pub fn get() -> Result<&'static Self> {
        static LIBRARY: LazyLock<Result<Library, String>> = LazyLock::new(|| {
            // SAFETY: only NCCL has this name.
            let library = unsafe {
                libloading::Library::new("libnccl.so.2").and_then(|library| functions(library))
            };
            let library = library.map_err(|error| {
                format!("{error}; install NCCL, and put its folder in LD_LIBRARY_PATH")
            })?;
            let mut version = 0;
            // SAFETY: the call writes one number.
            let _ = unsafe { (library.version)(&mut version) };
            // That version brought bf16 and the mean.
            if version < 21_000 {
                Err(format!("version {version} is older than 2.10"))
            } else {
                Ok(library)
            }
        });
        LIBRARY.as_ref().map_err(|reason| Error::Nccl(reason.clone()))
    }

    /// A call that is still in progress has not failed.
    pub fn check(&self, code: Code) -> Result {
        if code == Code::SUCCESS || code == Code::IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: NCCL has a constant text for any code.
        let text = unsafe { CStr::from_ptr((self.error_text)(code.0)) }.to_string_lossy();
        Err(Error::Nccl(match self.last_warning() {
            Some(warning) => format!("{text}; its last warning was: {warning}"),
            None => format!("{text}; NCCL_DEBUG=WARN prints the cause"),
        }))
    }

    fn last_warning(&self) -> Option<String> {
        let last_error = self.last_error?;
        // SAFETY: the call ignores the handle, and returns a static buffer that ends in a zero.
        let text = unsafe { CStr::from_ptr(last_error(Handle::NULL)) }.to_string_lossy();
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    }
}
