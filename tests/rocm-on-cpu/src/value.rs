//! The types that an instruction gives to its operands.

use half::f16;

/// How a constant becomes a value of some type.
#[derive(PartialEq)]
pub enum Kind {
    Unsigned,
    Signed,
    Float,
}

/// `bool` is a lane's bit of a mask.
pub trait Value: Copy + 'static {
    const BITS: u32;
    const KIND: Kind;

    /// From the low bits of `bits`.
    fn of_bits(bits: u64) -> Self;

    fn bits(self) -> u64;
}

macro_rules! integer {
    ($type:ty, $unsigned:ty, $kind:ident) => {
        impl Value for $type {
            const BITS: u32 = <$type>::BITS;
            const KIND: Kind = Kind::$kind;

            fn of_bits(bits: u64) -> Self {
                bits as Self
            }

            fn bits(self) -> u64 {
                (self as $unsigned).into()
            }
        }
    };
}

integer!(u16, u16, Unsigned);
integer!(u32, u32, Unsigned);
integer!(u64, u64, Unsigned);
integer!(i16, u16, Signed);
integer!(i32, u32, Signed);
integer!(i64, u64, Signed);

macro_rules! float {
    ($type:ty, $unsigned:ty) => {
        impl Value for $type {
            const BITS: u32 = <$unsigned>::BITS;
            const KIND: Kind = Kind::Float;

            fn of_bits(bits: u64) -> Self {
                Self::from_bits(bits as $unsigned)
            }

            fn bits(self) -> u64 {
                self.to_bits().into()
            }
        }
    };
}

float!(f16, u16);
float!(f32, u32);

impl Value for bool {
    const BITS: u32 = 1;
    const KIND: Kind = Kind::Unsigned;

    fn of_bits(bits: u64) -> Self {
        bits & 1 == 1
    }

    fn bits(self) -> u64 {
        self.into()
    }
}
