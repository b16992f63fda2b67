//! Collects the buffers of a planned step for [`crate::step`], which makes the launches.

use super::plan::BoundPlan;
use crate::optimizer::settings::Controls;
use crate::optimizer::store::{Parts, StateSlab};
use crate::recipe::{DynamicScale, Options};
use crate::runtime::launch::Allocations;
use crate::step::{Clocks, Dynamics, HostArrays, IdleOperands, SlabOperands, Steering, WholeStep};
use crate::tensor::state::{Extent, Role};

fn host_arrays<'a>(slab: &'a StateSlab, parts: &'a Parts) -> Option<HostArrays<'a>> {
    let window = parts.scratch.window.as_deref().filter(|_| slab.format.on_host)?;
    Some(HostArrays { specs: &slab.specs, arrays: &slab.arrays, window })
}

impl BoundPlan<'_> {
    /// An optimizer's step. Unless it `ticks`, the averages do not count it, as with the later pieces
    /// of a step.
    pub fn steered<'a>(
        &'a self,
        parts: &'a Parts,
        options: &Options,
        controls: &'a Controls,
        ticks: bool,
    ) -> WholeStep<'a> {
        let steering = Steering {
            controls: &controls.values,
            decision: &controls.decision,
            loss_scale: &controls.loss_scale,
            is_decided: options.skips_nonfinite(),
        };
        let scale = options.dynamic_scale().unwrap_or(DynamicScale::new().growth_interval(0));
        let dynamics = Dynamics {
            init_scale: scale.init_scale as f32,
            growth_factor: scale.growth_factor as f32,
            backoff_factor: scale.backoff_factor as f32,
            growth_interval: scale.growth_interval,
        };
        let averaged = parts.slabs.iter().filter(|slab| ticks && slab.format.average);
        let clocks = averaged.map(|slab| Clocks {
            factors: &slab.factors,
            parts: slab.layout.used.parts,
            stride: slab.factors_stride(),
        });
        let step = self.on(parts, Some(steering));
        let idle = step.batches.idle.iter().map(|segments| {
            let slab = &parts.slabs[segments.slab];
            IdleOperands {
                batches: step.batches,
                segments,
                table: step.table,
                allocations: step.allocations,
                controls: &controls.values,
                copies: slab.copies().collect(),
                host: host_arrays(slab, parts),
                factors: &slab.factors,
                stride: slab.factors_stride(),
            }
        });
        WholeStep { dynamics, clocks: clocks.collect(), idle: idle.collect(), ..step }
    }

    /// The step on `parts`, with no loss scale and no average.
    pub fn on<'a>(&'a self, parts: &'a Parts, steering: Option<Steering<'a>>) -> WholeStep<'a> {
        let plan = &self.plan;
        let allocations = Allocations {
            kept: &parts.allocations,
            given: &self.allocations,
            addresses: &plan.addresses,
        };
        let slabs = plan.batches.advances.iter().map(|segments| {
            let slab = &parts.slabs[segments.slab];
            let own = |extent| {
                slab.arrays_where(move |spec| (spec.role, spec.extent) == (Role::Rule, extent))
            };
            let step = SlabOperands {
                batches: &plan.batches,
                segments,
                table: &plan.table,
                allocations,
                steering,
                state: own(Extent::Element).collect(),
                lines: own(Extent::Row).chain(own(Extent::Column)).collect(),
                carried: own(Extent::Tensor).next(),
                copies: slab.copies().collect(),
                host: host_arrays(slab, parts),
                scratch: parts.scratch.words.as_ref().filter(|_| slab.kernels.id.has_survey),
                variances: slab.variances().map(|array| &slab.arrays[array]),
                iteration: slab.kernels.id.iteration.zip(parts.scratch.memory.as_ref()),
                steps: &slab.steps,
                factors: &slab.factors,
                coefficients: slab.coefficients,
            };
            (slab.kernels, step)
        });
        WholeStep {
            batches: &plan.batches,
            table: &plan.table,
            partials: &plan.partials,
            allocations,
            steering,
            dynamics: Dynamics::default(),
            clocks: Vec::new(),
            slabs: slabs.collect(),
            idle: Vec::new(),
        }
    }
}
