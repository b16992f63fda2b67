//! The device memory that an optimizer holds.

use crate::optimizer::Optimizer;
use crate::runtime::Buffer;
use crate::tensor::state::Role;

/// Bytes of device memory, from [`Optimizer::footprint`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// The weights that the optimizer owns.
    pub weights: u64,
    /// The f32 copies of 16-bit weights.
    pub master_weights: u64,
    /// The rules' arrays, such as Adam's moments, and the averages of the weights.
    pub state: u64,
    /// Step counts, settings, the tables and partial sums of the last two plans, the scratch memory of rules such as
    /// Muon, the sums of accumulated gradients, and any weights that are set aside for their averages.
    pub other: u64,
}

impl Footprint {
    /// The sum of the four fields.
    pub fn total(&self) -> u64 {
        self.weights + self.master_weights + self.state + self.other
    }
}

fn bytes<'a>(buffers: impl IntoIterator<Item = &'a Buffer>) -> u64 {
    buffers.into_iter().map(|buffer| buffer.bytes().len() as u64).sum()
}

impl Optimizer {
    /// The bytes that the optimizer holds, padding included. Gradient slabs and recordings are not counted.
    pub fn footprint(&self) -> Footprint {
        let set_aside = self.set_aside.iter().flat_map(|set_aside| set_aside.buffers());
        let sums = self.sums.iter().flat_map(|sums| sums.allocations());
        let plan = self
            .plans
            .memory()
            .chain(self.idle_plans.memory())
            .chain(self.store.parts.scratch.buffers())
            .chain(set_aside)
            .chain(sums);
        let controls = self.controls.buffers();
        let first = Footprint { other: bytes(plan.chain(controls)), ..Footprint::default() };
        self.store.parts.slabs.iter().fold(first, |sum, slab| Footprint {
            weights: sum.weights + bytes(slab.arrays_with(Role::Weights)),
            master_weights: sum.master_weights + bytes(slab.arrays_with(Role::Master)),
            state: sum.state
                + bytes(slab.arrays_with(Role::Rule).chain(slab.arrays_with(Role::Average))),
            other: sum.other + bytes([&slab.steps, &slab.factors]),
        })
    }
}
