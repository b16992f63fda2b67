//! The checks of the buffers that an operation is given. Each names the argument that it refuses.

use std::fmt::Display;

use cubecl::ir::features::TypeUsage;

use super::buffer::Buffer;
use super::client::wgpu;
use super::device::Device;
use crate::check;
use crate::dtype::{DType, Element};
use crate::error::{Checked, ErrorKind};

pub(crate) fn element_type(name: impl Display, buffer: &Buffer, expected: DType) -> Checked {
    if buffer.dtype() == expected {
        return Ok(());
    }
    Err(ErrorKind::ElementType { name: name.to_string(), found: buffer.dtype(), expected })
}

/// Checks that users' kernels on `device` can take `T`.
pub(crate) fn computes<T: Element>(device: &Device) -> Checked {
    let usage = device.client().properties().type_usage(T::cube_type());
    // CubeCL claims bf16 on the CPU, where it does not link, and on a client that is forced to WGSL.
    let claimed_only =
        T::DTYPE == DType::Bf16 && (device.limits().is_cpu || wgpu::runs_wgsl(device.client()));
    if usage.is_superset(TypeUsage::Buffer | TypeUsage::Conversion) && !claimed_only {
        return Ok(());
    }
    Err(ErrorKind::Unsupported { feature: format!("the type {}", T::DTYPE) })
}

/// Checks that `buffer` holds `dtype` on `device`.
pub(crate) fn typed(name: impl Display, buffer: &Buffer, device: &Device, dtype: DType) -> Checked {
    device.owns_buffers_of(&name, buffer.device())?;
    element_type(name, buffer, dtype)
}

/// Checks that `buffer` holds f32, f16 or bf16 on `device`.
pub(crate) fn floats(name: impl Display, buffer: &Buffer, device: &Device) -> Checked {
    device.owns_buffers_of(&name, buffer.device())?;
    check::float_type(name, buffer.dtype())
}

/// Checks that `buffer` holds one f32 on `device`.
pub(crate) fn scalar(name: &str, buffer: &Buffer, device: &Device) -> Checked {
    typed(name, buffer, device, DType::F32)?;
    check::length(name, buffer.len(), "a scalar", 1)
}

/// An argument and its name.
pub(crate) type Named<'a> = (&'a str, &'a Buffer);

/// Checks that all `arguments` hold `dtype`, and have the device and the length of the first argument.
pub(crate) fn alike<'a>(arguments: impl IntoIterator<Item = Named<'a>>, dtype: DType) -> Checked {
    let mut first = None;
    for (name, buffer) in arguments {
        let (first_name, first) = *first.get_or_insert((name, buffer));
        typed(name, buffer, first.device(), dtype)?;
        check::length(name, buffer.len(), first_name, first.len())?;
    }
    Ok(())
}

/// The items of `list`, which must be one for each of `parts` parts. A list with no end is an error too.
pub(crate) fn one_for_each_part<T>(
    name: &str,
    list: impl IntoIterator<Item = T>,
    parts: usize,
) -> Checked<Vec<T>> {
    let items: Vec<_> = list.into_iter().take(2 * parts + 1).collect();
    check::length(name, items.len(), "the list of parts", parts).map(|()| items)
}
