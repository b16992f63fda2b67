//! Tensors on a device whose memory cubestep cannot reach. A call works on copies on the host.

use candle_core::{Device, Tensor};
use cubestep::Buffer;
use cubestep_foreign::CpuDevice;

use super::cpu;
use crate::error::Result;

fn on_host(tensor: &Tensor) -> candle_core::Result<Tensor> {
    match tensor.device() {
        Device::Cpu => tensor.detach().force_contiguous(),
        _ => tensor.detach().to_device(&Device::Cpu),
    }
}

/// As [`Memory::lend`](super::Memory::lend).
pub(super) unsafe fn lend(
    cpu: &CpuDevice,
    written: &[&Tensor],
    read: &[Tensor],
    work: impl FnOnce(&[Buffer], &[Buffer]) -> Result,
) -> Result {
    let copies = written.iter().copied().map(on_host).collect::<candle_core::Result<Vec<_>>>()?;
    let read = read.iter().map(on_host).collect::<candle_core::Result<Vec<_>>>()?;
    // SAFETY: the caller makes the same promise.
    unsafe { cpu::lend(cpu, &Vec::from_iter(&copies), &read, work) }?;
    for (original, copy) in written.iter().zip(copies) {
        let values = copy.flatten_all()?.to_device(original.device())?;
        original.detach().flatten_all()?.slice_set(&values, 0, 0)?;
    }
    Ok(())
}
