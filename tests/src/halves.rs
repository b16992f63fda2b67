//! The 16-bit types.

use cubestep::DType;
use cubestep::half::{bf16, f16};

/// Both of them.
pub const HALVES: [DType; 2] = [DType::F16, DType::Bf16];

/// The distance from 1 to the next number of a 16-bit type, and 0 for f32.
pub fn spacing(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 2f64.powi(-10),
        DType::Bf16 => 2f64.powi(-7),
        _ => 0.0,
    }
}

/// Each of `values`, rounded to the nearest number of `dtype`.
pub fn rounded(dtype: DType, values: &[f32]) -> Vec<f32> {
    let round = |&value: &f32| match dtype {
        DType::F16 => f16::from_f32(value).to_f32(),
        DType::Bf16 => bf16::from_f32(value).to_f32(),
        _ => value,
    };
    values.iter().map(round).collect()
}
