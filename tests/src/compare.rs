//! Comparisons that a NaN cannot pass by accident.

use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, bail, ensure};

/// Set while the suite runs on a device that compiles kernels without running them. Its results are
/// all zeros, and a case must get past them to reach the rest of its kernels.
pub(crate) static COMPILE_ONLY: AtomicBool = AtomicBool::new(false);

/// Fails with `message` unless a statement about a device's results `holds`.
pub fn expect(holds: bool, message: impl FnOnce() -> String) -> Result<()> {
    ensure!(holds || COMPILE_ONLY.load(Ordering::Relaxed), message());
    Ok(())
}

/// `got` equals `want`.
pub fn equal<T: PartialEq + Debug>(name: &str, got: T, want: T) -> Result<()> {
    expect(got == want, || format!("{name} is {got:?}, not {want:?}"))
}

fn each(name: &str, got: &[f32], want: &[f64], allowed: impl Fn(f64) -> f64) -> Result<()> {
    equal(&format!("the length of {name}"), got.len(), want.len())?;
    let passes = |got: f64, want: f64| match want.is_finite() {
        true => (got - want).abs() <= allowed(want),
        false => got == want || (got.is_nan() && want.is_nan()),
    };
    match got.iter().zip(want).position(|(&got, &want)| !passes(got.into(), want)) {
        Some(i) => expect(false, || format!("{name}[{i}] is {:e}, not {:e}", got[i], want[i])),
        None => Ok(()),
    }
}

/// Each element is within `tolerance` times the largest finite magnitude in `want`.
pub fn close(name: &str, got: &[f32], want: &[f64], tolerance: f64) -> Result<()> {
    let finite = want.iter().filter(|want| want.is_finite());
    let scale = finite.fold(0.0, |scale: f64, want| scale.max(want.abs()));
    each(name, got, want, |_| tolerance * scale)
}

/// Each element is within `tolerance` times its own expected magnitude.
pub fn relatively_close(name: &str, got: &[f32], want: &[f64], tolerance: f64) -> Result<()> {
    each(name, got, want, |want| tolerance * want.abs())
}

/// The norm of the difference is within `tolerance` times that of `want`.
pub fn close_in_norm(name: &str, got: &[f32], want: &[f64], tolerance: f64) -> Result<()> {
    equal(&format!("the length of {name}"), got.len(), want.len())?;
    let error: f64 = got.iter().zip(want).map(|(&got, want)| (f64::from(got) - want).powi(2)).sum();
    let error = error.sqrt();
    let norm = want.iter().map(|want| want * want).sum::<f64>().sqrt();
    expect(error <= tolerance * norm, || format!("{name} is off by {:e} of its norm", error / norm))
}

/// The two arrays have the same bits.
pub fn same_bits(name: &str, got: &[f32], want: &[f32]) -> Result<()> {
    equal(&format!("the length of {name}"), got.len(), want.len())?;
    match got.iter().zip(want).position(|(got, want)| got.to_bits() != want.to_bits()) {
        Some(i) => expect(false, || format!("{name}[{i}] is {:e}, not {:e}", got[i], want[i])),
        None => Ok(()),
    }
}

/// `result` is an error whose message contains `message`.
pub fn refused<T, E: ToString>(result: Result<T, E>, message: &str) -> Result<()> {
    match result {
        Ok(_) => expect(false, || format!("no error, where {message:?} was due")),
        Err(error) if error.to_string().contains(message) => Ok(()),
        Err(error) => bail!("the error is {:?}, without {message:?}", error.to_string()),
    }
}
