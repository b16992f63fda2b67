//! What the driver knows of the capture of a graph on a stream.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::LazyLock;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUgraph, CUresult, CUstream, CUstreamCaptureStatus};

use crate::server::{Outcome, Owner};

/// A capture that is under way.
#[derive(Clone, Copy)]
pub(super) struct Capture {
    pub id: u64,
    /// Null if the capture has failed.
    graph: CUgraph,
}

type GetCaptureInfo = unsafe extern "C" fn(
    CUstream,
    *mut CUstreamCaptureStatus,
    *mut u64,
    *mut CUgraph,
    *mut c_void,
    *mut usize,
) -> CUresult;

/// Every driver since CUDA 11.3 has this function. cudarc names it only if the build finds a toolkit before CUDA 13.
static GET_CAPTURE_INFO: LazyLock<Result<GetCaptureInfo, libloading::Error>> =
    LazyLock::new(|| {
        let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
        // SAFETY: the driver is loaded already and stays so, and the function has this signature.
        unsafe {
            let driver = Box::leak(Box::new(libloading::Library::new(name)?));
            Ok(*driver.get(b"cuStreamGetCaptureInfo_v2")?)
        }
    });

/// Fails if the driver cannot tell of captures.
pub(super) fn check_driver() -> Result<(), &'static libloading::Error> {
    GET_CAPTURE_INFO.as_ref().map(drop)
}

/// The capture on `stream`, if any. The thread's own context stays as it is.
///
/// # Safety
///
/// The stream must exist, and be one of `context`'s.
pub(super) unsafe fn capture_on(context: &CudaContext, stream: CUstream) -> Option<Capture> {
    // The legacy stream cannot be captured.
    if stream.is_null() {
        return None;
    }
    let get_info = GET_CAPTURE_INFO.as_ref().ok()?;
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let mut capture = Capture { id: 0, graph: null_mut() };
    // SAFETY: the calls write only the values that they are given. If one fails, so does all work on the stream.
    unsafe {
        sys::cuCtxPushCurrent_v2(context.cu_ctx()).result().ok()?;
        get_info(stream, &mut status, &mut capture.id, &mut capture.graph, null_mut(), null_mut());
        context.record_err(sys::cuCtxPopCurrent_v2(&mut null_mut()).result());
    }
    (status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE).then_some(capture)
}

impl Capture {
    /// Makes the graph own `kept`. A thread of the driver's drops it, and the drop must not call the driver.
    pub fn keep(self, kept: Owner) -> Outcome {
        unsafe extern "C" fn release(kept: *mut c_void) {
            // SAFETY: the driver calls this once, with the pointer that it was given.
            drop(unsafe { Box::from_raw(kept.cast::<Owner>()) });
        }
        if self.graph.is_null() {
            return Err("the capture of a graph has failed".into());
        }
        let kept = Box::into_raw(Box::new(kept)).cast();
        let mut object = null_mut();
        let any_thread = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        // SAFETY: the graph lives while the capture lasts. It takes a reference of its own, and ours is given up.
        unsafe {
            sys::cuUserObjectCreate(&mut object, kept, Some(release), 1, any_thread).result()?;
            let retained = sys::cuGraphRetainUserObject(self.graph, object, 1, 0).result();
            Ok(sys::cuUserObjectRelease(object, 1).result().and(retained)?)
        }
    }
}
