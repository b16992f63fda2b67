//! The two groups of 128 units that sum a tile, 64 rows each.
//!
//! A plane has 16 of those rows. For each 16 columns, a unit has eight sums: two neighbours in each
//! quarter of 8 by 8, with the lower left quarter second.

use cubecl::prelude::*;

use super::layout::{BOX, Cube, MOST_BOXES, MULTIPLIERS, Ring, STAGES, Ticket, sixteen_at};
use crate::matrix::nvidia::ptx;
use crate::matrix::product::Turned;
use crate::matrix::program::Form;

/// A unit's sums in one box.
const SUMS: usize = 32;

const PLAIN: Turned = Turned { left: false, right: false };

/// Starts to add the 64 terms of the present stage, once it is filled. If `keep` is 0, the sums
/// begin with those terms.
#[cube]
fn start_stage(
    sums: &mut Array<f32>,
    cube: &Cube,
    ring: &Ring,
    multiplier: u32,
    keep: u32,
    #[comptime] boxes: u32,
    #[comptime] turned: Turned,
) {
    let left = ptx::describe_boxes(cube.staged(ring.stage, multiplier));
    let right = ptx::describe_boxes(cube.staged(ring.stage, MULTIPLIERS));
    ptx::barrier_wait(cube.filled(ring.stage), ring.parity);
    ptx::begin_batch();
    #[unroll]
    for part in 0..4u32 {
        // 16 terms are 16 rows of a turned box, and otherwise 32 bytes of each row.
        ptx::multiply(
            sums,
            left + comptime!(part as u64 * if turned.left { 128 } else { 2 }),
            right + comptime!(part as u64 * if turned.right { 128 } else { 2 }),
            if comptime!(part == 0) { keep } else { 1u32.runtime() },
            comptime!(boxes * BOX),
            comptime!(turned.left),
            comptime!(turned.right),
        );
    }
    ptx::end_batch();
}

/// Adds the polynomial's other two terms to box number `across` of the tile. That box of the left
/// operand lies at `own`.
#[cube]
fn add_lower_powers(
    sums: &mut Array<f32>,
    ticket: &Ticket,
    own: u32,
    multiplier: u32,
    #[comptime] across: u32,
) {
    let plane = UNIT_POS / 32 % 4;
    let lane = UNIT_POS % 32;
    let first_row = ticket.row + multiplier * BOX + plane * 16 + lane / 4;
    let first_column = ticket.column + across * BOX + lane % 4 * 2;
    let mut quarters = Array::<u32>::new(4usize);
    #[unroll]
    for x in 0..4u32 {
        ptx::load_quarters(&mut quarters, sixteen_at(own, plane, x));
        #[unroll]
        for index in 0..8u32 {
            let pair = quarters[comptime!(index as usize / 2)];
            let element =
                if comptime!(index % 2 == 0) { ptx::low_of(pair) } else { ptx::high_of(pair) };
            let row = first_row + comptime!(index / 2 % 2 * 8);
            let column = first_column + comptime!(16 * x + index / 4 * 8 + index % 2);
            let diagonal = select(row == column, ticket.weights.of_diagonal, 0.0f32);
            sums[comptime!(across as usize * SUMS + (8 * x + index) as usize)] +=
                fma(ticket.weights.of_left, element, diagonal);
        }
    }
}

/// Sums all terms of a tile that is `boxes` wide.
#[cube]
fn sum_tile(
    sums: &mut Array<f32>,
    cube: &Cube,
    ring: &mut Ring,
    ticket: &Ticket,
    multiplier: u32,
    #[comptime] boxes: u32,
    #[comptime] turned: Turned,
) {
    let lane = UNIT_POS % 32;
    let stages = cube.stages_of(&ticket.instruction);
    let mut own_stages = 0u32;
    if comptime!(turned == PLAIN) {
        let in_reach = min(stages - ticket.column / BOX, boxes);
        own_stages = select(ticket.instruction.is(Form::Polynomial), in_reach, 0u32);
        #[unroll]
        for across in 0..boxes {
            if across < own_stages {
                start_stage(sums, cube, &*ring, multiplier, across, boxes, turned);
                ptx::wait_for_sums(sums, comptime!(boxes * BOX));
                add_lower_powers(
                    sums,
                    ticket,
                    cube.staged(ring.stage, multiplier),
                    multiplier,
                    across,
                );
                sync_plane();
                ptx::arrive_if_zero(cube.emptied(ring.stage), lane);
                ring.advance();
            }
        }
    }
    // A stage is given back when the products of the next stage have been started.
    let mut previous = 0u32;
    let mut keeps_previous = 1u32;
    for index in own_stages..stages {
        start_stage(sums, cube, &*ring, multiplier, index, boxes, turned);
        ptx::wait_for_all_batches_but_one();
        ptx::arrive_if_zero(cube.emptied(previous), keeps_previous);
        previous = ring.stage;
        keeps_previous = lane;
        ring.advance();
    }
    ptx::wait_for_sums(sums, comptime!(boxes * BOX));
    ptx::arrive_if_zero(cube.emptied(previous), keeps_previous);
}

/// Rounds the sums to f16, and writes them to this multiplier's results.
#[cube]
fn write_results(sums: &Array<f32>, cube: &Cube, ticket: &Ticket, multiplier: u32) {
    #[unroll]
    for across in 0..MOST_BOXES {
        if across < ticket.boxes {
            #[unroll]
            for x in 0..4u32 {
                let mut quarters = Sequence::<u32>::new();
                #[unroll]
                for quarter in 0..4usize {
                    let first = comptime!(across as usize * SUMS + 8 * x as usize + 2 * quarter);
                    let low = ticket.weights.scale * sums[first];
                    let high = ticket.weights.scale * sums[comptime!(first + 1)];
                    quarters.push(ptx::pair_of(low, high));
                }
                let row = sixteen_at(cube.result(multiplier, across), UNIT_POS / 32 % 4, x);
                ptx::store_quarters(row, quarters[0], quarters[1], quarters[2], quarters[3]);
            }
        }
    }
}

#[cube]
pub fn run(shared: &mut [u32], cube: &Cube, multiplier: u32) {
    let count = comptime!(MOST_BOXES as usize * SUMS);
    let mut sums = Array::<f32>::new(count);
    #[unroll]
    for index in 0..count {
        sums[index] = 0.0;
    }
    let turned = comptime!(Turned { left: cube.program.is_tall, right: true });
    let half = comptime!(MOST_BOXES / 2);
    let results = STAGES + multiplier;
    let mut ring = Ring::start();
    let mut results_parity = 1u32;
    loop {
        ptx::barrier_wait(cube.filled(ring.stage), ring.parity);
        let ticket = Ticket::read(&*shared, ring.stage);
        if ticket.boxes != 0 {
            // The layout of the operands and the width are part of an instruction.
            let is_turned = cube.is_turned(&ticket.instruction);
            if is_turned && ticket.boxes == MOST_BOXES {
                sum_tile(&mut sums, cube, &mut ring, &ticket, multiplier, MOST_BOXES, turned);
            } else if is_turned {
                sum_tile(&mut sums, cube, &mut ring, &ticket, multiplier, half, turned);
            } else if ticket.boxes == MOST_BOXES {
                sum_tile(&mut sums, cube, &mut ring, &ticket, multiplier, MOST_BOXES, PLAIN);
            } else {
                sum_tile(&mut sums, cube, &mut ring, &ticket, multiplier, half, PLAIN);
            }
        }
        ptx::barrier_wait(cube.emptied(results), results_parity);
        results_parity ^= 1;
        write_results(&sums, cube, &ticket, multiplier);
        if UNIT_POS % 128 == 0 {
            ticket.write(shared, results);
        }
        ptx::fence_shared();
        ptx::arrive(cube.filled(results));
        if ticket.boxes == 0 {
            break;
        }
    }
}
