//! A whole step, from top to bottom: measure, decide, advance, update.
//!
//! The first two phases look at all gradients together, and are here. Each group's rule supplies the rest:
//! see [`RuleKernels`](crate::rules::phases::RuleKernels). The kernels are in `kernels/src/step`.

use cubecl::prelude::AddressType;
use cubestep_kernels::step::average::tick;
use cubestep_kernels::step::decide::{DynamicsLaunch, decide};
use cubestep_kernels::step::measure::measure_many;
use cubestep_kernels::tile::table::TilesLaunch;

use super::plan::PlannedStep;
use crate::optimizer::settings::Controls;
use crate::optimizer::store::{Parts, StateSlab};
use crate::plan::batch::Batch;
use crate::plan::limits::Work;
use crate::recipe::{DynamicScale, Options};
use crate::rules::phases::{Allocations, SlabStep, Steering};
use crate::runtime::Buffer;
use crate::runtime::launch::{Access, Binding, Launch};
use crate::tensor::state::{Extent, Role};

#[derive(Clone, Copy)]
pub(in crate::optimizer) enum Phase<'a> {
    /// Writes the sum of squares of each tile of the gradients.
    Measure,
    /// Turns these sums of squares into the norm, the clip factor and whether to skip.
    Decide { sums: &'a Buffer, moves_scale: bool },
    /// The tick of each average's clock, and then each rule's own phases. An element-wise rule *advances* its step counts, and then *updates* each tile.
    Rules,
}

/// All that a step's launches are made from.
#[derive(Clone, Copy)]
pub(in crate::optimizer) struct StepLaunches<'a> {
    pub parts: &'a Parts,
    pub planned: &'a PlannedStep,
    /// `None` when a gradient slab adds a micro-batch, since the factors of that rule never change.
    pub settings: Option<(&'a Options, &'a Controls)>,
    /// Whether the averages count this step. They do not count the later pieces of a step.
    pub ticks: bool,
}

impl<'a> StepLaunches<'a> {
    /// The launches of a whole step. Without skipping, there is nothing to measure or to decide.
    pub fn whole(self) -> Vec<Launch<'a>> {
        if !self.settings.is_some_and(|(options, _)| options.skips_nonfinite()) {
            return self.launches(&[Phase::Rules]);
        }
        let plan = &self.planned.plan;
        // A step with no gradient says nothing of whether the loss scale could be larger.
        let moves_scale = !plan.batches.parts.is_empty();
        let decide = Phase::Decide { sums: &plan.partials, moves_scale };
        self.launches(&[Phase::Measure, decide, Phase::Rules])
    }

    pub fn launches(self, phases: &[Phase<'a>]) -> Vec<Launch<'a>> {
        let mut launches = Vec::new();
        for &phase in phases {
            match phase {
                Phase::Measure => launches
                    .extend(self.planned.plan.batches.list.iter().map(|batch| self.measure(batch))),
                Phase::Decide { sums, moves_scale } => launches
                    .extend(self.settings.map(|settings| self.decide(settings, sums, moves_scale))),
                Phase::Rules => self.rules(&mut launches),
            }
        }
        launches
    }

    fn allocations(self) -> Allocations<'a> {
        Allocations { kept: &self.parts.allocations, given: &self.planned.allocations }
    }

    fn measure(self, batch: &'a Batch) -> Launch<'a> {
        let plan = &self.planned.plan;
        let (shape, format) = (
            plan.batches.shape(batch, batch.tiles.len(), Work::MeasureMany),
            batch.key.formats.grad,
        );
        let grads = self.allocations().bind(Access::Read, batch.grads());
        let bindings = [Binding::updates([&plan.partials]), grads, Binding::reads([&plan.table])];
        // SAFETY: the table was planned from the offsets and lengths that these gradients were checked for,
        // and there is a partial sum for each of its tiles.
        unsafe {
            Launch::new(shape, bindings, format, move |call, [partials, grads, table], format| {
                let tiles = TilesLaunch::new(batch.tiles.start, call.jobs(batch.tiles.len()));
                measure_many::launch_unchecked(
                    call.client,
                    call.cubes,
                    call.units,
                    call.address,
                    call.lanes,
                    partials.slice(),
                    grads.words(),
                    table.slice(),
                    tiles,
                    format,
                    call.team,
                );
            })
        }
    }

    fn decide(
        self,
        (options, controls): (&Options, &'a Controls),
        sums: &'a Buffer,
        moves_scale: bool,
    ) -> Launch<'a> {
        let (limits, count) = (self.parts.device.limits(), sums.len() / 4);
        let shape = limits.shape(limits.vectors(false), Work::Reduce, 1, 0, AddressType::U32);
        let scale = options.dynamic_scale().filter(|_| moves_scale);
        let scale = scale.unwrap_or(DynamicScale::new().growth_interval(0));
        let bindings = [
            Binding::updates([&controls.decision]),
            Binding::updates([&controls.loss_scale]),
            Binding::reads([&controls.values]),
            Binding::reads([sums]),
        ];
        // SAFETY: each buffer is a whole allocation, and the first three have the lengths that the kernel names.
        unsafe {
            Launch::new(
                shape,
                bindings,
                (),
                move |call, [decision, loss_scale, controls, sums], ()| {
                    let [first, growth, backoff] =
                        [scale.init_scale, scale.growth_factor, scale.backoff_factor]
                            .map(|value| value as f32);
                    let jobs = call.jobs(1);
                    decide::launch_unchecked(
                        call.client,
                        call.cubes,
                        call.units,
                        decision.slice(),
                        loss_scale.slice(),
                        controls.slice(),
                        sums.slice(),
                        count,
                        DynamicsLaunch::new(first, growth, backoff, scale.growth_interval),
                        jobs,
                        call.team,
                    );
                },
            )
        }
    }

    fn rules(self, launches: &mut Vec<Launch<'a>>) {
        let plan = &self.planned.plan;
        let steering = self.settings.map(|(options, controls)| Steering {
            controls: &controls.values,
            decision: &controls.decision,
            is_decided: options.skips_nonfinite(),
        });
        if let Some(steering) = steering.filter(|_| self.ticks) {
            let averaged = self.parts.slabs.iter().filter(|slab| slab.format.average);
            launches.extend(averaged.map(|slab| tick_of(slab, steering)));
        }
        let steps = plan.batches.advances.iter().map(|segments| {
            let (slab, scratch) = (&self.parts.slabs[segments.slab], &self.parts.scratch);
            let own = |extent| {
                slab.arrays_where(move |spec| (spec.role, spec.extent) == (Role::Rule, extent))
            };
            let step = SlabStep {
                batches: &plan.batches,
                segments,
                table: &plan.table,
                allocations: self.allocations(),
                steering,
                state: own(Extent::Element).collect(),
                lines: own(Extent::Row).chain(own(Extent::Column)).collect(),
                carried: own(Extent::Tensor).next(),
                copies: slab
                    .arrays_with(Role::Master)
                    .chain(slab.arrays_with(Role::Average))
                    .collect(),
                scratch: scratch.words.as_ref().filter(|_| slab.kernels.id.has_survey),
                variances: slab.variances().map(|array| &slab.arrays[array]),
                iteration: slab.kernels.id.iteration.zip(scratch.memory.as_ref()),
                steps: &slab.steps,
                factors: &slab.factors,
                coefficients: slab.coefficients,
            };
            (slab.kernels.stages, step)
        });
        let steps: Vec<_> = steps.collect();
        for stage in 0..2 {
            for (stages, step) in &steps {
                stages[stage].iter().for_each(|phase| phase(step, launches));
            }
        }
    }
}

/// The launch that counts a step for the average of each part of `slab`, with or without a gradient.
fn tick_of<'a>(slab: &'a StateSlab, steering: Steering<'a>) -> Launch<'a> {
    let limits = slab.factors.device().limits();
    let vectors = limits.vectors(false);
    let count = slab.layout.used.parts;
    let jobs = count.div_ceil(limits.team(vectors, Work::Measure).units);
    let shape = limits.shape(vectors, Work::Measure, jobs, count, AddressType::U32);
    let bindings = [
        Binding::updates([&slab.factors]),
        Binding::reads([steering.controls]),
        Binding::reads([steering.decision]),
    ];
    // SAFETY: each of the slab's parts has its factors, and among them the offset of its controls.
    unsafe {
        Launch::new(
            shape,
            bindings,
            steering.is_decided,
            move |call, [factors, controls, decision], is_decided| {
                let count = call.jobs(count);
                tick::launch_unchecked(
                    call.client,
                    call.cubes,
                    call.units,
                    factors.slice(),
                    controls.slice(),
                    decision.slice(),
                    count,
                    slab.factors_stride(),
                    is_decided,
                    call.team,
                );
            },
        )
    }
}
