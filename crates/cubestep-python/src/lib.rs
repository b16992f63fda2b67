//! The native half of `cubestep_torch.optim`: cubestep's adapter calls, on addresses, DLPack's tensors and JSON.
//!
//! It does not link PyTorch, so one build serves every version. The Python half owns all memory, and answers for
//! each address that it passes. Every call that reaches a device releases the GIL, since the device's thread takes the
//! GIL to allocate.

// The modules are layers. Each imports only from those above it.
mod error;

mod device;

mod dlpack;

mod recipe;

mod loan;

mod optimizer;

use pyo3::prelude::*;

#[pymodule]
fn cubestep_native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<device::Device>()?;
    module.add_class::<optimizer::Optimizer>()?;
    module.add_function(wrap_pyfunction!(dlpack::describe, module)?)?;
    module.add_function(wrap_pyfunction!(recipe::resolve, module)?)?;
    module.add_function(wrap_pyfunction!(recipe::check_choices, module)?)
}
