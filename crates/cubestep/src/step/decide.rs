//! The launches that look at all gradients together: they measure them, and decide on the step.

use cubecl::prelude::AddressType;
use cubestep_kernels::step::decide::{self as kernel, DynamicsLaunch};
use cubestep_kernels::step::measure::measure_many;
use cubestep_kernels::tile::table::TilesLaunch;

use super::slab::Steering;
use crate::plan::batch::{Batch, Batches};
use crate::plan::limits::Work;
use crate::runtime::Buffer;
use crate::runtime::launch::{Binding, Launch, call_kernel};

/// How the loss scale moves. With a `growth_interval` of 0 it never does.
#[derive(Clone, Copy, Default)]
pub(crate) struct Dynamics {
    pub init_scale: f32,
    pub growth_factor: f32,
    pub backoff_factor: f32,
    pub growth_interval: u32,
}

impl Dynamics {
    pub(super) fn at_rest(self) -> Self {
        Self { growth_interval: 0, ..self }
    }
}

pub(super) fn measure<'a>(
    batches: &Batches,
    batch: &'a Batch,
    grads: Binding<'a>,
    table: &'a Buffer,
    partials: &'a Buffer,
) -> Launch<'a> {
    let shape = batches.shape(batch, batch.tiles.len(), Work::MeasureMany);
    let format = batch.key.formats.grad;
    let bindings = [Binding::updates([partials]), grads, Binding::reads([table])];
    // SAFETY: the table was planned from the offsets and lengths that these gradients were checked for,
    // and there is a partial sum for each of its tiles.
    unsafe {
        Launch::new(shape, bindings, format, move |call, [partials, grads, table], format| {
            let tiles = TilesLaunch::new(batch.tiles.start, call.jobs(batch.tiles.len()));
            call_kernel!(
                call,
                measure_many::launch_unchecked,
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

pub(super) fn decide<'a>(
    steering: Steering<'a>,
    dynamics: Dynamics,
    sums: &'a Buffer,
) -> Launch<'a> {
    let limits = steering.decision.device().limits();
    let shape = limits.shape(limits.vectors(false), Work::Reduce, 1, 0, AddressType::U32);
    let count = sums.len() / 4;
    let bindings = [
        Binding::updates([steering.decision]),
        Binding::updates([steering.loss_scale]),
        Binding::reads([steering.controls]),
        Binding::reads([sums]),
    ];
    let Dynamics { init_scale, growth_factor, backoff_factor, growth_interval } = dynamics;
    // SAFETY: each buffer is a whole allocation, and the first three have the lengths that the kernel names.
    unsafe {
        Launch::new(shape, bindings, (), move |call, [decision, loss_scale, controls, sums], ()| {
            let jobs = call.jobs(1);
            kernel::decide::launch_unchecked(
                call.client,
                call.cubes,
                call.units,
                decision.slice(),
                loss_scale.slice(),
                controls.slice(),
                sums.slice(),
                count,
                DynamicsLaunch::new(init_scale, growth_factor, backoff_factor, growth_interval),
                jobs,
                call.team,
            );
        })
    }
}
