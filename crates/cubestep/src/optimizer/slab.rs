//! Gradients that share allocations, and that micro-batches are added into.

use cubestep_kernels::control::PLAN_HEAD;
use cubestep_kernels::rule::Accumulate;

use super::Optimizer;
use super::bank::{Bank, Seat};
use super::parts::{Part, Parts};
use super::precision::Encoding;
use super::schedule::Kernels;
use crate::error::{Checked, Result, named};
use crate::{Buffer, DType, launch, ops};

/// An f32 gradient for each of an optimizer's [parts](Optimizer::parts), in as few allocations as its state.
///
/// A step on these needs one launch however many tensors there are.
pub struct GradientSlab {
    slabs: Vec<Buffer>,
    views: Vec<Buffer>,
    /// Adding is an update of the views, by a rule with no state and one plan that never changes.
    parts: Parts,
    bank: Bank,
}

impl Optimizer {
    /// Gradients of zero for the present tensors.
    pub fn gradient_slab(&self) -> Result<GradientSlab> {
        named("gradient_slab", || {
            let device = &self.device;
            let slabs = self.banks.iter().map(|bank| Buffer::zeroed(device, DType::F32, bank.len));
            let slabs = slabs.collect::<Checked<Vec<_>>>()?;
            let mut parts = Parts::new(device, None);
            parts.extend(
                self.parts().iter().map(|part| Part {
                    weights: slabs[part.bank]
                        .view(part.seat.elements..part.seat.elements + part.range.len()),
                    bank: 0,
                    seat: Seat { index: 0, state: part.seat.elements, ..part.seat },
                    ..part.clone()
                }),
            );
            let (none, one) = (Buffer::upload::<u32>(device, &[])?, 1f32.to_bits());
            let plan: [u32; PLAN_HEAD] = [1, one, one];
            let bank = Bank {
                kernels: Kernels::of::<Accumulate>(),
                coefficients: 0,
                len: 0,
                encoding: Encoding::F32,
                weights: none.clone(),
                arrays: Vec::new(),
                steps: none,
                plans: Buffer::upload(device, &plan)?,
            };
            Ok(GradientSlab {
                views: parts.list().iter().map(|part| part.weights.clone()).collect(),
                slabs,
                parts,
                bank,
            })
        })
    }
}

impl GradientSlab {
    /// The gradient of each part: for a backward pass to write, and for [`Optimizer::step`].
    pub fn views(&self) -> &[Buffer] {
        &self.views
    }

    /// Adds one micro-batch's gradients, which are given as to [`Optimizer::step`]. They may be f16 or bf16.
    pub fn add<'a>(
        &mut self,
        grads: impl IntoIterator<Item = impl Into<Option<&'a Buffer>>>,
    ) -> Result<()> {
        named("add", || {
            let banks = std::slice::from_ref(&self.bank);
            let routed = self.parts.route(grads, banks)?;
            let launches = routed.updates(banks, self.parts.allocations());
            launch::run(self.bank.plans.device(), &launches.collect::<Vec<_>>())
        })
    }

    /// Sets every gradient to zero.
    pub fn zero(&self) -> Result<()> {
        named("zero", || self.slabs.iter().try_for_each(|slab| ops::fill(slab, 0.0f32)))
    }
}

impl std::fmt::Debug for GradientSlab {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("GradientSlab").field("views", &self.views.len()).finish_non_exhaustive()
    }
}
