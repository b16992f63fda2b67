//! The checks of numbers, lengths and names. Each names the argument that it refuses.

use std::fmt::Display;
use std::ops::{Bound, Range, RangeBounds};

use crate::dtype::DType;
use crate::error::{Checked, ErrorKind};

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

/// Checks a limit, which may be infinite.
pub(crate) fn limit(name: impl Display, value: f64) -> Checked<f64> {
    setting(name, value, value >= 0.0, "at least 0")
}

pub(crate) fn beta(name: &str, value: f64) -> Checked<f64> {
    setting(name, value, (0.0..1.0).contains(&value), "in [0, 1)")
}

pub(crate) fn share(name: &str, value: f64) -> Checked<f64> {
    setting(name, value, (0.0..=1.0).contains(&value), "in [0, 1]")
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

/// `limit`, a number of elements, or less where `usize` has 32 bits. The bytes of so many f32 fit an `isize`.
pub(crate) const fn addressable(limit: u64) -> u64 {
    if usize::BITS < 64 { (1 << 29) - 1 } else { limit }
}

/// Checks the length of a name that the user chose.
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

/// Checks that a tensor of `total` elements can have `shape`.
pub(crate) fn shape(name: impl Display, shape: &[usize], total: usize) -> Checked {
    const MAX_AXES: u64 = 64;
    at_most(format_args!("the number of axes of {name}"), shape.len() as u64, MAX_AXES)?;
    let elements = shape.iter().fold(1usize, |product, &axis| product.saturating_mul(axis));
    length(name, total, format_args!("its shape {shape:?}"), elements)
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

pub(crate) fn float_type(name: impl Display, found: DType) -> Checked {
    if found != DType::U32 {
        return Ok(());
    }
    Err(ErrorKind::ElementType { name: name.to_string(), found, expected: DType::F32 })
}
