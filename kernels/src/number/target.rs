//! What a kernel is being compiled for.

use cubecl::prelude::*;

#[cube]
pub fn is_cpu() -> comptime_type!(bool) {
    intrinsic!(|scope| {
        let state = scope.state();
        state.device_properties.as_ref().is_some_and(|of| of.hardware.num_cpu_cores.is_some())
    })
}

/// Whether the kernel is a shader of WGSL, SPIR-V or Metal. Only the other targets state a count of processors.
#[cube]
pub fn is_shader() -> comptime_type!(bool) {
    intrinsic!(|scope| {
        let state = scope.state();
        let hardware = state.device_properties.as_ref().map(|properties| &properties.hardware);
        hardware.is_none_or(|of| of.num_cpu_cores.or(of.num_streaming_multiprocessors).is_none())
    })
}
