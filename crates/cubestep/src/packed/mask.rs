//! A buffer that chooses rows, with a u32 or an f32 for each.

use cubecl::prelude::Numeric;
use cubestep_kernels::packed::adam::MaskLaunch;

use crate::dtype::DType;
use crate::runtime::Buffer;
use crate::runtime::launch::{Argument, Binding};

/// With no buffer, all rows are chosen.
#[derive(Clone, Copy)]
pub(super) struct Mask<'a>(pub Option<&'a Buffer>);

impl<'a> Mask<'a> {
    pub fn is_float(self) -> bool {
        self.0.is_some_and(|mask| mask.dtype() == DType::F32)
    }

    pub fn binding(self) -> Binding<'a> {
        Binding::reads(self.0)
    }

    /// The kernel's argument, for a launch whose rows begin at `first_row`.
    pub fn arg<M: Numeric>(self, bound: Argument, first_row: usize) -> MaskLaunch<M> {
        let bits = u32::MAX >> u32::from(self.is_float());
        MaskLaunch::new(bound.slots(), self.0.map_or(0, Buffer::offset) + first_row, bits)
    }
}
