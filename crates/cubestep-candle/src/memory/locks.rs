//! candle hands out a tensor's storage for writing only within an operation in place, which holds the tensor's lock.

use std::cell::Cell;

use candle_core::{CpuStorage, CudaStorage, InplaceOp1, Layout, Tensor};

use crate::error::Result;

/// A storage whose lock is held.
pub(super) enum Locked<'a> {
    Cpu(&'a mut CpuStorage),
    Cuda(#[cfg_attr(not(feature = "cuda"), expect(dead_code))] &'a mut CudaStorage),
}

struct Operation<F, T> {
    work: Cell<Option<F>>,
    outcome: Cell<Option<T>>,
}

impl<F: FnOnce(Locked, &Layout) -> T, T> Operation<F, T> {
    fn run(&self, storage: Locked, layout: &Layout) -> candle_core::Result<()> {
        self.outcome.set(self.work.take().map(|work| work(storage, layout)));
        Ok(())
    }
}

impl<F: FnOnce(Locked, &Layout) -> T, T> InplaceOp1 for Operation<F, T> {
    fn name(&self) -> &'static str {
        "cubestep"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
        self.run(Locked::Cpu(storage), layout)
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, layout: &Layout) -> candle_core::Result<()> {
        self.run(Locked::Cuda(storage), layout)
    }
}

/// Runs `work` while no other thread can use `tensor`.
pub(super) fn with_lock<T>(
    tensor: &Tensor,
    work: impl FnOnce(Locked, &Layout) -> Result<T>,
) -> Result<T> {
    let operation = Operation { work: Cell::new(Some(work)), outcome: Cell::new(None) };
    tensor.inplace_op1(&operation)?;
    operation.outcome.take().ok_or_else(unexpected)?
}

/// The error for a storage of another kind than its tensor was checked to have.
pub(super) fn unexpected() -> candle_core::Error {
    candle_core::Error::msg("a tensor's storage does not have the tensor's type and device")
}
