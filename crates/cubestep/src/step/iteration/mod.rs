//! Muon's iteration, one [round](crate::plan::rounds) after another.
//!
//! A round writes its tensors' updates to the work memory, iterates them there, and descends along
//! the result. [`staging`] comes in between for tensors that do not lie as they are iterated.

#[cfg(feature = "nvidia")]
mod hopper;
mod products;
mod resident;
mod stack;
mod staging;

use std::ops::Range;

use cubestep_kernels::rules::surveyed::muon::{MuonDescent, MuonUpdate};
use stack::Stack;
use staging::StagedBlocks;

use super::pass::TilePass;
use super::slab::SlabOperands;
use super::update;
use crate::plan::batch::{Batch, Round};
use crate::plan::rounds::{IterationKernel, MatrixKind};
use crate::plan::span::pieces;
use crate::runtime::launch::Launch;

pub(super) fn iterate_and_update<'a>(step: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>) {
    for round in &step.batches.rounds[step.segments.rounds.clone()] {
        for (matrices, tiles) in round.matrices.slices(round.turn) {
            run_slice(step, round, matrices, tiles, launches);
        }
    }
}

/// Appends the launches for `matrices` of each of the round's tensors, which lie in its `tiles`.
fn run_slice<'a>(
    step: &SlabOperands<'a>,
    round: &'a Round,
    matrices: Range<usize>,
    tiles: Range<usize>,
    launches: &mut Vec<Launch<'a>>,
) {
    let Some((iteration, work)) = step.iteration else { return };
    let batches = &step.batches.list[round.batches.clone()];
    // A tensor that goes in slices is alone in its batch.
    let tiles_of = |batch: &Batch| match matrices.len() == round.matrices.count {
        true => batch.tiles.clone(),
        false => batch.tiles.start + tiles.start..batch.tiles.start + tiles.end,
    };
    let stack_of = |kind: MatrixKind, matrices_each: usize| Stack {
        kind,
        program: iteration.program(kind),
        work,
        first_record: round.first_record,
        tensors: round.tensors,
        matrices_each,
        factors_each: step.factors_stride(),
    };

    let updates = if round.matrices.is_staged { &work.stage } else { &work.buffers[0] };
    for batch in batches {
        let pass = TilePass::to_work(step, batch, tiles_of(batch), updates);
        update::push::<MuonUpdate>(step, pass, launches);
    }
    let mut directions = updates;
    for run in &round.matrices.runs {
        for staged in pieces(matrices.len(), round.turn.iterated) {
            let stack = stack_of(run.kind, staged.len() * run.count);
            if round.matrices.is_staged {
                let blocks = StagedBlocks {
                    round,
                    run,
                    stack,
                    matrices_before: matrices.start,
                    first_matrix: staged.start,
                };
                blocks.gather(step, launches);
                let result = iterate(step, stack, launches);
                blocks.scatter(step, result, launches);
            } else {
                directions = &work.buffers[iterate(step, stack, launches)];
            }
        }
    }
    for batch in batches {
        let pass = TilePass::out_of_work(step, batch, tiles_of(batch), directions);
        update::push::<MuonDescent>(step, pass, launches);
    }
}

/// Appends the launches of the whole program, and returns the number of the buffer with the result.
fn iterate<'a>(step: &SlabOperands<'a>, stack: Stack<'a>, launches: &mut Vec<Launch<'a>>) -> usize {
    if stack.program.steps == 0 {
        return 0;
    }
    match stack.kind.engine(stack.limits()) {
        IterationKernel::Resident(piece) => {
            launches.push(resident::launch(step, stack, piece));
            return 0;
        }
        #[cfg(feature = "nvidia")]
        IterationKernel::Hopper => launches.extend(hopper::launches(step, stack)),
        IterationKernel::EachProduct => {
            for instruction in stack.program.instructions() {
                launches.push(products::launch(step, stack, instruction));
            }
        }
    }
    stack.program.result()
}
