//! Counters in device memory, by which a stream and the copies on other streams keep in order.

use cubecl::prelude::*;

/// Sets counter number `index` to `value`. It does nothing with a `count` of 0.
#[cube(launch_unchecked)]
pub fn raise(counters: &mut [Atomic<u32>], index: usize, value: u32, count: usize) {
    if count > 0 {
        counters[index].store(value);
    }
}

/// Ends once counter number `index` has reached `value`. Counters wrap round. It ends at once with a `count` of 0.
#[cube(launch_unchecked)]
pub fn wait_for(counters: &mut [Atomic<u32>], index: usize, value: u32, count: usize) {
    let mut is_behind = count > 0;
    while is_behind {
        // An addition goes to the memory that all share, where a load might be served from a processor's own cache.
        is_behind = counters[index].fetch_add(0u32) - value >= 1u32 << 31;
    }
}
