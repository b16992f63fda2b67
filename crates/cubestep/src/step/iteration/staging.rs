//! The launches that move blocks between the stage and a stack. See [`cubestep_kernels::matrix::staged`].
//!
//! Their sums and scales go to buffers that the iteration is not using. Each has room for them, since
//! a block takes at least 64 bytes in every buffer, and 4 bytes for each of its outputs in a buffer of
//! matrices.

use cubestep_kernels::matrix::program::MATRIX_BUFFERS;
use cubestep_kernels::matrix::staged::blocks::BlocksLaunch;
use cubestep_kernels::matrix::staged::gather::{gather_blocks, measure_blocks, scale_blocks};
use cubestep_kernels::matrix::staged::normuon::{outputs_in_a_job, rescale_blocks, track_outputs};
use cubestep_kernels::matrix::staged::scatter::scatter_blocks;
use cubestep_kernels::tile::walk::TILE;
use half::f16;

use super::stack::Stack;
use crate::plan::batch::Round;
use crate::plan::limits::{LaunchShape, Work};
use crate::plan::rounds::BlockRun;
use crate::runtime::Buffer;
use crate::runtime::launch::{Binding, Call, Launch, call_kernel};
use crate::step::slab::SlabOperands;

/// The blocks of one run, in each matrix that a round has in the stage.
#[derive(Clone, Copy)]
pub(super) struct StagedBlocks<'a> {
    pub round: &'a Round,
    pub run: &'a BlockRun,
    pub stack: Stack<'a>,
    /// A tensor's matrices before those in the stage, and those in the stage before the stack's.
    pub matrices_before: usize,
    pub first_matrix: usize,
}

impl<'a> StagedBlocks<'a> {
    /// Appends the launches that fill the stack.
    pub fn gather(self, step: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>) {
        launches.extend([self.measure(step), self.scale(step), self.copy_in(step)]);
    }

    /// Appends the launches that bring the stack back from buffer number `result`.
    pub fn scatter(self, step: &SlabOperands<'a>, result: usize, launches: &mut Vec<Launch<'a>>) {
        let buffers = &self.stack.work.buffers;
        let stack = &buffers[result];
        let sums = &buffers[1 - result];
        if let Some(variances) = step.variances {
            launches.push(self.track(step, variances, sums, stack));
            launches.push(self.rescale(step, variances, sums));
        }
        launches.push(self.copy_out(step, stack));
    }

    fn partials(&self) -> &'a Buffer {
        &self.stack.work.buffers[1]
    }

    fn scales(&self) -> &'a Buffer {
        &self.stack.work.buffers[MATRIX_BUFFERS]
    }

    fn argument(&self, call: &Call) -> BlocksLaunch {
        let matrices = &self.round.matrices;
        let run = self.run;
        BlocksLaunch::new(
            call.jobs(self.stack.count()),
            run.rows,
            run.columns,
            run.kind.rows,
            run.kind.columns,
            matrices.outputs_last.into(),
            run.first_output,
            run.count,
            matrices.rows,
            matrices.columns,
            self.matrices_before,
            self.first_matrix,
            matrices.tensor_stride(self.round.turn.matrices),
            self.stack.owners(),
        )
    }

    /// The shape of a launch with `jobs` for each block.
    fn shape(&self, step: &SlabOperands, jobs: usize) -> LaunchShape {
        let limits = self.stack.limits();
        let count = self.stack.count();
        let elements = count * self.run.rows * self.run.columns;
        limits.shape(
            limits.vectors(false),
            Work::Square,
            count * jobs,
            elements,
            step.batches.address,
        )
    }

    fn tiles(&self) -> usize {
        (self.run.rows * self.run.columns).div_ceil(TILE)
    }

    fn measure(self, step: &SlabOperands<'a>) -> Launch<'a> {
        let bindings =
            [Binding::updates([self.partials()]), Binding::reads([&self.stack.work.stage])];
        // SAFETY: the round was planned to fit the stage and the stack, and the module's heading says
        // why the small arrays fit. The table has a record for each of the round's tensors.
        unsafe {
            Launch::new(
                self.shape(step, self.tiles()),
                bindings,
                (),
                move |call, [partials, stage], ()| {
                    let blocks = self.argument(&call);
                    call_kernel!(
                        call,
                        measure_blocks::launch_unchecked,
                        partials.slice(),
                        stage.slice(),
                        blocks,
                        call.team,
                    );
                },
            )
        }
    }

    fn scale(self, step: &SlabOperands<'a>) -> Launch<'a> {
        let bindings = [
            Binding::updates([self.scales()]),
            Binding::reads([self.partials()]),
            Binding::reads([step.factors]),
            Binding::reads([step.table]),
        ];
        // SAFETY: as in `measure`.
        unsafe {
            Launch::new(
                self.shape(step, 1),
                bindings,
                (),
                move |call, [scales, partials, factors, table], ()| {
                    let blocks = self.argument(&call);
                    call_kernel!(
                        call,
                        scale_blocks::launch_unchecked,
                        scales.slice(),
                        partials.slice(),
                        factors.slice(),
                        table.slice(),
                        blocks,
                        call.team,
                    );
                },
            )
        }
    }

    fn copy_in(self, step: &SlabOperands<'a>) -> Launch<'a> {
        let kind = self.run.kind;
        let work = self.stack.work;
        let shape = self.shape(step, (kind.rows * kind.columns).div_ceil(TILE));
        let bindings = [
            Binding::updates([&work.buffers[0]]),
            Binding::reads([&work.stage]),
            Binding::reads([self.scales()]),
        ];
        // SAFETY: as in `measure`.
        unsafe {
            Launch::new(
                shape,
                bindings,
                kind.halves,
                move |call, [stack, stage, scales], halves| {
                    let blocks = self.argument(&call);
                    let kernel = match halves {
                        true => gather_blocks::launch_unchecked::<f16>,
                        false => gather_blocks::launch_unchecked::<f32>,
                    };
                    kernel(
                        call.client,
                        call.cubes,
                        call.units,
                        call.address,
                        stack.slice(),
                        stage.slice(),
                        scales.slice(),
                        blocks,
                        call.team,
                    );
                },
            )
        }
    }

    fn track(
        self,
        step: &SlabOperands<'a>,
        variances: &'a Buffer,
        sums: &'a Buffer,
        stack: &'a Buffer,
    ) -> Launch<'a> {
        let outputs =
            if self.round.matrices.outputs_last { self.run.columns } else { self.run.rows };
        let shape = self.shape(step, outputs.div_ceil(outputs_in_a_job(self.shape(step, 1).team)));
        let bindings = [
            Binding::updates([variances]),
            Binding::updates([sums]),
            Binding::reads([stack]),
            Binding::reads([step.factors]),
            Binding::reads([step.table]),
        ];
        // SAFETY: as in `measure`. Each record says where its tensor's variances begin.
        unsafe {
            Launch::new(
                shape,
                bindings,
                self.run.kind.halves,
                move |call, [variances, sums, stack, factors, table], halves| {
                    let blocks = self.argument(&call);
                    let kernel = match halves {
                        true => track_outputs::launch_unchecked::<f16>,
                        false => track_outputs::launch_unchecked::<f32>,
                    };
                    kernel(
                        call.client,
                        call.cubes,
                        call.units,
                        call.address,
                        variances.slice(),
                        sums.slice(),
                        stack.slice(),
                        factors.slice(),
                        table.slice(),
                        blocks,
                        call.team,
                    );
                },
            )
        }
    }

    fn rescale(
        self,
        step: &SlabOperands<'a>,
        variances: &'a Buffer,
        sums: &'a Buffer,
    ) -> Launch<'a> {
        let bindings = [
            Binding::updates([self.scales()]),
            Binding::reads([variances]),
            Binding::reads([sums]),
            Binding::reads([step.table]),
        ];
        // SAFETY: as in `track`.
        unsafe {
            Launch::new(
                self.shape(step, 1),
                bindings,
                (),
                move |call, [scales, variances, sums, table], ()| {
                    let blocks = self.argument(&call);
                    call_kernel!(
                        call,
                        rescale_blocks::launch_unchecked,
                        scales.slice(),
                        variances.slice(),
                        sums.slice(),
                        table.slice(),
                        blocks,
                        call.team,
                    );
                },
            )
        }
    }

    fn copy_out(self, step: &SlabOperands<'a>, stack: &'a Buffer) -> Launch<'a> {
        let bindings = [
            Binding::updates([&self.stack.work.stage]),
            Binding::reads([stack]),
            Binding::reads(
                step.variances.into_iter().flat_map(|variances| [variances, self.scales()]),
            ),
            Binding::reads([step.factors]),
            Binding::reads([step.table]),
        ];
        let shape = self.shape(step, self.tiles());
        // SAFETY: as in `track`.
        unsafe {
            Launch::new(
                shape,
                bindings,
                self.run.kind.halves,
                move |call, [stage, stack, normuon, factors, table], halves| {
                    let blocks = self.argument(&call);
                    let kernel = match halves {
                        true => scatter_blocks::launch_unchecked::<f16>,
                        false => scatter_blocks::launch_unchecked::<f32>,
                    };
                    kernel(
                        call.client,
                        call.cubes,
                        call.units,
                        call.address,
                        stage.slice(),
                        stack.slice(),
                        normuon.words(),
                        factors.slice(),
                        table.slice(),
                        blocks,
                        call.team,
                    );
                },
            )
        }
    }
}
