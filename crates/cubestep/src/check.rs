//! The checks that operations share. Each names the argument that it refuses.

use std::fmt::Display;
use std::ops::{Bound, Range, RangeBounds};

use cubecl::ir::features::TypeUsage;

use crate::backend::wgpu;
use crate::error::{Checked, ErrorKind};
use crate::{Buffer, DType, Device, Element};

pub(crate) fn setting(name: impl Display, value: f64, holds: bool, expected: &str) -> Checked<f64> {
    if holds {
        return Ok(value);
    }
    Err(ErrorKind::Setting { name: name.to_string(), value, expected: expected.into() })
}

/// Kernels compute in f32, so that is where a setting must be finite.
pub(crate) fn finite(name: impl Display, value: f64) -> Checked<f64> {
    setting(name, value, (value as f32).is_finite(), "finite in f32")
}

pub(crate) fn non_negative(name: impl Display, value: f64) -> Checked<f64> {
    let holds = value >= 0.0 && (value as f32).is_finite();
    setting(name, value, holds, "at least 0 and finite in f32")
}

/// A limit, which may be infinite.
pub(crate) fn limit(name: impl Display, value: f64) -> Checked<f64> {
    setting(name, value, value >= 0.0, "at least 0")
}

pub(crate) fn beta(name: &str, value: f64) -> Checked<f64> {
    setting(name, value, (0.0..1.0).contains(&value), "in [0, 1)")
}

pub(crate) fn length(
    name: impl Display,
    len: usize,
    other: impl Display,
    expected: usize,
) -> Checked {
    if len == expected {
        return Ok(());
    }
    Err(ErrorKind::Length { name: name.to_string(), len, other: other.to_string(), expected })
}

pub(crate) fn at_most(name: impl Display, size: u64, limit: u64) -> Checked {
    if size <= limit {
        return Ok(());
    }
    Err(ErrorKind::TooLarge { name: name.to_string(), size, limit })
}

/// A name of the user's. The limit keeps a checkpoint's header within what safetensors allows.
pub(crate) fn name(what: &str, name: &str) -> Checked {
    at_most(format_args!("the length of {what} in bytes"), name.len() as u64, 1024)
}

pub(crate) fn same<T: PartialEq + std::fmt::Debug>(
    name: impl Display,
    found: T,
    expected: T,
) -> Checked {
    if found == expected {
        return Ok(());
    }
    Err(ErrorKind::Mismatch {
        name: name.to_string(),
        found: format!("{found:?}"),
        expected: format!("{expected:?}"),
    })
}

pub(crate) fn present<T>(name: impl Display, value: Option<T>) -> Checked<T> {
    value.ok_or_else(|| ErrorKind::Missing { name: name.to_string() })
}

/// `range`, with its open ends taken from `bounds`, within which it must lie.
pub(crate) fn range(
    name: impl Display,
    range: impl RangeBounds<usize>,
    bounds: Range<usize>,
) -> Checked<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => bounds.start,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => bounds.end,
    };
    if bounds.start <= start && start <= end && end <= bounds.end {
        return Ok(start..end);
    }
    Err(ErrorKind::Range { name: name.to_string(), start, end, bounds })
}

pub(crate) fn element_type(name: impl Display, buffer: &Buffer, expected: DType) -> Checked {
    if buffer.dtype() == expected {
        return Ok(());
    }
    Err(ErrorKind::ElementType { name: name.to_string(), found: buffer.dtype(), expected })
}

/// Users' kernels on `device` can take `T`.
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

/// `buffer` holds `dtype` on `device`.
pub(crate) fn operand(
    name: impl Display,
    buffer: &Buffer,
    device: &Device,
    dtype: DType,
) -> Checked {
    device.owns(&name, buffer.allocation().handle())?;
    element_type(name, buffer, dtype)
}

pub(crate) fn float_type(name: impl Display, found: DType) -> Checked {
    if found != DType::U32 {
        return Ok(());
    }
    Err(ErrorKind::ElementType { name: name.to_string(), found, expected: DType::F32 })
}

/// `buffer` holds f32, f16 or bf16 on `device`.
pub(crate) fn floats(name: impl Display, buffer: &Buffer, device: &Device) -> Checked {
    device.owns(&name, buffer.allocation().handle())?;
    float_type(name, buffer.dtype())
}

/// `buffer` holds one f32 on `device`.
pub(crate) fn scalar(name: &str, buffer: &Buffer, device: &Device) -> Checked {
    operand(name, buffer, device, DType::F32)?;
    length(name, buffer.len(), "a scalar", 1)
}

/// An argument and its name.
pub(crate) type Named<'a> = (&'a str, &'a Buffer);

/// All of `arguments` hold `dtype`, on the device and with the length of the first.
pub(crate) fn alike<'a>(arguments: impl IntoIterator<Item = Named<'a>>, dtype: DType) -> Checked {
    let mut first = None;
    for (name, buffer) in arguments {
        let (first_name, first) = *first.get_or_insert((name, buffer));
        operand(name, buffer, first.device(), dtype)?;
        length(name, buffer.len(), first_name, first.len())?;
    }
    Ok(())
}

/// No `written` buffer shares an element with any other argument.
pub(crate) fn disjoint(written: &[Named], read: &[Named]) -> Checked {
    for (index, (name, buffer)) in written.iter().enumerate() {
        let mut others = written[index + 1..].iter().chain(read);
        if let Some((other, _)) = others.find(|(_, other)| buffer.overlaps(other)) {
            return Err(ErrorKind::Overlap { name: name.to_string(), other: other.to_string() });
        }
    }
    Ok(())
}
