//! The few functions of NCCL that the exchange calls.
//!
//! cudarc's loader would miss `libnccl.so.2`, which is the only name that NCCL has without its development files.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::LazyLock;

use cubestep_foreign::cudarc::driver::sys::CUstream;

use crate::error::{Error, Result};

/// `ncclComm_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Handle(pub *mut c_void);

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
#[repr(transparent)]
#[must_use]
pub(super) struct Code(pub c_int);

macro_rules! functions {
    ($($field:ident = $name:literal ($($argument:ty),*) -> $result:ty;)*) => {
        pub(super) struct Library {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> $result,)*
            _loaded: libloading::Library,
        }

        /// # Safety
        ///
        /// The library must be NCCL's.
        unsafe fn functions(library: libloading::Library) -> Result<Library, libloading::Error> {
            // SAFETY: the signatures are those of `nccl.h`.
            Ok(unsafe { Library { $($field: *library.get($name)?,)* _loaded: library } })
        }
    };
}

// A device's pointer is a `u64`.
functions! {
    version = b"ncclGetVersion" (&mut c_int) -> Code;
    error_text = b"ncclGetErrorString" (c_int) -> *const c_char;
    new_id = b"ncclGetUniqueId" (&mut Id) -> Code;
    init = b"ncclCommInitRank" (&mut Handle, c_int, Id, c_int) -> Code;
    destroy = b"ncclCommDestroy" (Handle) -> Code;
    abort = b"ncclCommAbort" (Handle) -> Code;
    late_error = b"ncclCommGetAsyncError" (Handle, &mut Code) -> Code;
    start_group = b"ncclGroupStart" () -> Code;
    end_group = b"ncclGroupEnd" () -> Code;
    reduce = b"ncclReduce" (u64, u64, usize, Type, Operation, c_int, Handle, CUstream) -> Code;
    broadcast = b"ncclBroadcast" (u64, u64, usize, Type, c_int, Handle, CUstream) -> Code;
    all_gather = b"ncclAllGather" (u64, u64, usize, Type, Handle, CUstream) -> Code;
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

    pub fn check(&self, Code(code): Code) -> Result {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: NCCL has a constant text for any code.
        let text = unsafe { CStr::from_ptr((self.error_text)(code)) };
        Err(Error::Nccl(format!("{}; NCCL_DEBUG=WARN prints the cause", text.to_string_lossy())))
    }
}
