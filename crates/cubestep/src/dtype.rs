//! The types of a buffer's elements.

use std::fmt;

use cubecl::prelude::{CubeElement, LaunchArg, Numeric};
use cubestep_kernels::number::format::Format;

/// The type of a [`Buffer`](crate::Buffer)'s elements.
///
/// cubestep's own kernels take all of them on every backend, with no help from the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// `f32`.
    F32,
    /// `u32`.
    U32,
    /// [`half::f16`].
    F16,
    /// [`half::bf16`].
    Bf16,
}

impl DType {
    /// Bytes in an element.
    pub fn size(self) -> usize {
        match self {
            Self::F32 | Self::U32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    /// Whether `len` elements from `offset` on are *ragged*: they share a 32-bit word with an element outside them,
    /// which someone else may write.
    pub(crate) fn is_ragged(self, offset: usize, len: usize) -> bool {
        self.size() == 2 && (offset | len) % 2 == 1
    }

    /// The format in which cubestep's kernels load and store this type. They treat a u32 as the bits of an f32.
    pub(crate) fn format(self) -> Format {
        match self {
            Self::F32 | Self::U32 => Format::F32,
            Self::F16 => Format::F16,
            Self::Bf16 => Format::Bf16,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::U32 => "u32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        })
    }
}

/// A host type that has a [`DType`]. It cannot be implemented outside this crate.
pub trait Element: Numeric + CubeElement + LaunchArg<RuntimeArg = Self> + sealed::Sealed {
    /// The type as a value.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($host:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $host {}
        impl Element for $host {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(f32 => F32, u32 => U32, half::f16 => F16, half::bf16 => Bf16);
