//! Random input that can be made again for any range, so that no large copy stays on the host.

use std::ops::Range;
use std::sync::LazyLock;

use anyhow::Result;
use cubestep::{Buffer, Device};

/// Magnitudes in [1, 2], so that any of them can be a divisor. The length is a prime.
static POOL: LazyLock<Vec<f32>> = LazyLock::new(|| cubestep_tests::data::divisors(0, 1_000_003));

/// The elements `range` of array number `seed`.
pub fn values(seed: usize, range: Range<usize>) -> Vec<f32> {
    let mut values = Vec::with_capacity(range.len());
    let mut start = (seed * 7919 + range.start) % POOL.len();
    while values.len() < range.len() {
        values.extend_from_slice(&POOL[start..POOL.len().min(start + range.len() - values.len())]);
        start = 0;
    }
    values
}

pub fn upload(device: &Device, seed: usize, range: Range<usize>) -> Result<Buffer> {
    Ok(Buffer::from_slice(device, &values(seed, range))?)
}

/// The two ends of `0..len`, which are what is checked against the oracle.
pub fn ends(len: usize) -> [Range<usize>; 2] {
    let size = len.min(10_000);
    [0..size, len - size..len]
}

/// The host's threads, if they are what the device computes with.
pub fn cpu_threads(device: &Device) -> Option<usize> {
    device.client().properties().hardware.num_cpu_cores.map(|cores| cores as usize)
}

/// The length of the `flat` workload, and the number of buffers that it needs.
pub fn flat_shape(device: &Device) -> (usize, usize) {
    let name = device.to_string().to_lowercase();
    let software =
        ["llvmpipe", "swiftshader", "basic render"].iter().any(|driver| name.contains(driver));
    let len: usize = if software || cpu_threads(device).is_some() { 1 << 26 } else { 1 << 28 };
    (len, (4 * len as u64).div_ceil(device.max_buffer_bytes()).next_power_of_two() as usize)
}
