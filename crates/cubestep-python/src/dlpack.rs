//! Reads tensors' addresses and shapes through DLPack's exchange API, several times as fast as Python can ask for them.
//!
//! The structures are those of version 1.3 of `dlpack.h`. Later minor versions only append to them.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::slice;

use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCapsule, PyList, PyType};

/// `DLTensor`.
#[repr(C)]
struct Description {
    data: *mut c_void,
    /// The kind of device, and its number.
    device: [i32; 2],
    rank: i32,
    /// The kind of number, its bits, and its lanes.
    dtype: u32,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

type Describe = unsafe extern "C" fn(*mut ffi::PyObject, *mut Description) -> c_int;

/// The start of `DLPackExchangeAPI`.
#[repr(C)]
struct ExchangeApi {
    major_version: u32,
    _minor_version: u32,
    _other_entries: [*const c_void; 4],
    describe: Option<Describe>,
}

impl Description {
    /// Appends the device, the type and the shape to `facts`, and returns the address. `None` if the elements are not
    /// contiguous, or have no memory.
    ///
    /// # Safety
    ///
    /// The tensor must not have changed since it was described.
    unsafe fn note(&self, facts: &mut Vec<u8>) -> Option<u64> {
        let numbers = |first| match self.rank {
            0 => &[][..],
            // SAFETY: the tensor has this many numbers in either list.
            rank => unsafe { slice::from_raw_parts::<i64>(first, rank as usize) },
        };
        for number in [self.device[0], self.device[1], self.rank, self.dtype as i32] {
            facts.extend(number.to_ne_bytes());
        }
        let mut elements = 1;
        for (&side, &stride) in numbers(self.shape).iter().zip(numbers(self.strides)).rev() {
            if side > 1 && elements > 0 && stride != elements {
                return None;
            }
            elements *= side;
            facts.extend(side.to_ne_bytes());
        }
        (elements == 0 || !self.data.is_null()).then(|| self.data.addr() as u64 + self.byte_offset)
    }
}

fn describer_of(class: &Bound<PyType>) -> PyResult<Describe> {
    let capsule = class.getattr("__dlpack_c_exchange_api__")?.cast_into::<PyCapsule>()?;
    let api = capsule.pointer_checked(Some(c"dlpack_exchange_api"))?.cast::<ExchangeApi>();
    // SAFETY: a capsule of this name holds the table, which lasts as long as the process. All versions start with
    // their number.
    let describe =
        unsafe { if (*api.as_ptr()).major_version == 1 { api.as_ref().describe } else { None } };
    describe.ok_or_else(|| PyRuntimeError::new_err("PyTorch lacks version 1 of DLPack"))
}

/// Bytes that are equal for equal devices, types and shapes, and each tensor's address. `None` unless all of
/// `tensors` are instances of `class` that are dense and contiguous.
#[pyfunction]
pub(crate) fn describe<'py>(
    class: &Bound<'py, PyType>,
    tensors: &Bound<'py, PyList>,
) -> PyResult<Option<(Bound<'py, PyBytes>, Vec<u64>)>> {
    let describe = describer_of(class)?;
    let mut facts = Vec::with_capacity(32 * tensors.len());
    let mut addresses = Vec::with_capacity(tensors.len());
    for tensor in tensors {
        let mut description = MaybeUninit::uninit();
        // SAFETY: the function gets an instance of its own class, and fills the description if it returns 0. This
        // thread holds the GIL, so the tensor stays as it is.
        let address = unsafe {
            if ffi::PyObject_TypeCheck(tensor.as_ptr(), class.as_type_ptr()) == 0 {
                return Ok(None);
            }
            if describe(tensor.as_ptr(), description.as_mut_ptr()) != 0 {
                // The caller then looks at each tensor, and names the one that it cannot take.
                PyErr::take(class.py());
                return Ok(None);
            }
            description.assume_init().note(&mut facts)
        };
        let Some(address) = address else { return Ok(None) };
        addresses.push(address);
    }
    Ok(Some((PyBytes::new(class.py(), &facts), addresses)))
}
