//! Number formats. Arithmetic is always f32; a codec stands between it and memory.

use cubecl::prelude::*;

use crate::memory::{self, Place, Row};
use crate::slots::Slots;

/// Loads and stores one number format, a row at a time.
#[cube]
pub trait Codec: Send + Sync + 'static {
    /// What the buffers hold.
    type Word: Numeric;

    fn load<N: Size>(slots: &Slots<Self::Word>, at: &Place, row: &Row) -> Vector<f32, N>;

    fn store<N: Size>(slots: &mut Slots<Self::Word>, at: &Place, row: &Row, value: Vector<f32, N>);
}

/// Plain f32.
pub struct F32;

#[cube]
impl Codec for F32 {
    type Word = f32;

    fn load<N: Size>(slots: &Slots<f32>, at: &Place, row: &Row) -> Vector<f32, N> {
        memory::load::<f32, N>(slots, at, row)
    }

    fn store<N: Size>(slots: &mut Slots<f32>, at: &Place, row: &Row, value: Vector<f32, N>) {
        memory::store::<f32, N>(slots, at, row, value);
    }
}
