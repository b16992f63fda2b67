//! Keeps the order of arithmetic where the range of f32 depends on it.
//!
//! Metal compiles with fast-math, and Vulkan and WGSL allow the same reordering. `(x * TINY) * (x * TINY)` may then
//! become `x * x * 0`. No compiler can reorder across an integer operation whose other operand it does not know.

use cubecl::prelude::*;

use crate::number::target::is_shader;

/// `x`, as a number of which the compiler knows nothing. So `x` is computed in full before any use of it.
#[cube]
pub fn settled<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    let is_shader = is_shader();
    // The compilers of CUDA, ROCm and the CPU keep the order.
    if comptime!(is_shader) {
        // A compiler knows that this is 0 or 1, so `|` would leave an odd constant known.
        let zero = (CUBE_COUNT_X - CUBE_POS_X) >> 31;
        Vector::<f32, N>::reinterpret(Vector::<u32, N>::reinterpret(x) ^ Vector::new(zero))
    } else {
        x
    }
}

/// [`settled()`] for one number.
#[cube]
pub fn settled_one(x: f32) -> f32 {
    settled::<Const<1>>(Vector::new(x)).extract(0usize)
}
