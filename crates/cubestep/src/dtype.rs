//! The types of a buffer's elements.

use std::fmt;

use cubecl::prelude::{CubeElement, LaunchArg, Numeric};

/// The type of a [`Buffer`](crate::Buffer)'s elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// `f32`.
    F32,
    /// `u32`.
    U32,
    /// [`half::f16`]. Kernels can take it only where the device has it.
    F16,
}

impl DType {
    /// Bytes in an element.
    pub fn size(self) -> usize {
        match self {
            Self::F32 | Self::U32 => 4,
            Self::F16 => 2,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::U32 => "u32",
            Self::F16 => "f16",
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
elements!(f32 => F32, u32 => U32, half::f16 => F16);
