//! Powers from products and roots alone. On CUDA and ROCm, `pow` needs the vendor's library at run time.

use cubecl::prelude::*;

/// The bias correction `1 - beta^step`, given `rest = 1 - beta`.
///
/// It raises to the power by squaring, and holds each power `p` as `1 - p`. So it needs neither f64 nor `pow`, and
/// it keeps its precision for a beta that f32 would round to 1.
#[cube]
pub fn correction(rest: f32, step: u32) -> f32 {
    let mut result = 0.0f32;
    let mut power = rest;
    let mut left = step;
    while left != 0 {
        if left & 1 != 0 {
            result += power - result * power;
        }
        power += power - power * power;
        left >>= 1;
    }
    result
}

/// `base^exponent`, for a base in (0, 1] and an exponent from 0 to 2^31.
#[cube]
pub fn power(base: f32, exponent: f32) -> f32 {
    let mut result = 1.0f32;
    let mut square = base;
    let mut whole = exponent as u32;
    let mut root = base;
    let mut fraction = exponent - whole as f32;
    while whole != 0 {
        if whole & 1 != 0 {
            result *= square;
        }
        square *= square;
        whole >>= 1;
    }
    // Each bit of the fraction stands for one more square root. After 30 roots, any base has become 1.
    for _ in 0..30u32 {
        root = root.sqrt();
        fraction *= 2.0;
        if fraction >= 1.0 {
            result *= root;
            fraction -= 1.0;
        }
    }
    result
}
