//! The one unit that takes a cube's jobs, and has their operands copied to the stages.

use cubecl::prelude::*;

use super::layout::{
    BOX, BOX_BYTES, Cube, MOST_BOXES, MULTIPLIERS, Ring, TILE_COLUMNS, TILE_ROWS, Ticket,
    tiles_of_grid, tiles_of_triangle,
};
use crate::matrix::nvidia::ptx;
use crate::matrix::product::{Stack, Weights, row_in_triangle, tile_in_grid};
use crate::matrix::program::{Fetched, Form};
use crate::rules::surveyed::muon::WORK_SCALE;

#[cube]
fn tiles_of(cube: &Cube, instruction: &Fetched) -> u32 {
    let (rows, columns) = cube.result_size(instruction);
    select(instruction.is(Form::Back), tiles_of_grid(rows, columns), tiles_of_triangle(rows))
}

/// The ticket for tile number `tile` of `matrix`.
#[cube]
fn ticket_for(
    cube: &Cube,
    instruction: &Fetched,
    matrix: u32,
    tile: u32,
    factors: &[u32],
    words: &[u32],
    stack: &Stack,
) -> Ticket {
    let (rows, columns) = cube.result_size(instruction);
    let down = rows.div_ceil(TILE_ROWS) as usize;
    let tile = tile as usize;
    let (mut y, mut x) = tile_in_grid(tile, down, columns.div_ceil(TILE_COLUMNS) as usize);
    let mut end = columns;
    if !instruction.is(Form::Back) {
        // The two rows of a pair take turns, unless the result ends with the first of them.
        let pair = row_in_triangle(tile / 2);
        let within = tile - pair * (pair + 1);
        let has_two_rows = 2 * pair + 1 < down;
        y = 2 * pair + select(has_two_rows, within % 2, 0);
        x = select(has_two_rows, within / 2, within);
        end = min(columns, (y as u32 + 1) * TILE_ROWS);
    }
    let column = x as u32 * TILE_COLUMNS;

    let scale = select(instruction.is(Form::Gram), 1.0 / WORK_SCALE, 1.0f32);
    let is_polynomial = instruction.is(Form::Polynomial);
    let triple = instruction.triple() as usize;
    Ticket {
        instruction: Fetched { word: instruction.word },
        matrix,
        row: y as u32 * TILE_ROWS,
        column,
        boxes: select(end - column <= TILE_COLUMNS / 2, MOST_BOXES / 2, MOST_BOXES),
        weights: stack.owners.weights(
            factors,
            words,
            matrix as usize,
            is_polynomial,
            triple,
            scale,
        ),
    }
}

/// Starts to load the box with the operand's rows from `first` on, and its terms from `term` on.
#[cube]
fn load_operand(
    to: u32,
    map: u64,
    first: u32,
    term: u32,
    is_turned: bool,
    matrix: u32,
    barrier: u32,
) {
    let column = select(is_turned, first, term);
    let row = select(is_turned, term, first);
    ptx::load_box(to, map, column, row, matrix, barrier);
}

/// Hands `ticket` on with the first stage, and fills a stage for each 64 terms.
#[cube]
fn load_tile(shared: &mut [u32], cube: &Cube, ring: &mut Ring, ticket: &Ticket) {
    let left = cube.signals.map(ticket.instruction.left());
    let right = cube.signals.map(ticket.instruction.right());
    let right_is_turned = cube.is_turned(&ticket.instruction);
    let left_is_turned = right_is_turned && comptime!(cube.program.is_tall).runtime();
    let stages = cube.stages_of(&ticket.instruction);
    // The polynomial adds its left operand to the tile. It begins with the terms that are the tile's
    // own columns, so that the multipliers find those elements in the first stages.
    let mut term = select(ticket.instruction.is(Form::Polynomial), ticket.column, 0u32);
    for index in 0..stages {
        ptx::barrier_wait(cube.emptied(ring.stage), ring.parity ^ 1);
        if index == 0 {
            ticket.write(shared, ring.stage);
        }
        let barrier = cube.filled(ring.stage);
        ptx::arrive_expecting(barrier, (MULTIPLIERS + ticket.boxes) * BOX_BYTES);
        #[unroll]
        for down in 0..MULTIPLIERS {
            let to = cube.staged(ring.stage, down);
            load_operand(
                to,
                left,
                ticket.row + down * BOX,
                term,
                left_is_turned,
                ticket.matrix,
                barrier,
            );
        }
        #[unroll]
        for across in 0..MOST_BOXES {
            if across < ticket.boxes {
                let to = cube.staged(ring.stage, MULTIPLIERS + across);
                let first = ticket.column + across * BOX;
                load_operand(to, right, first, term, right_is_turned, ticket.matrix, barrier);
            }
        }
        term = select(term + BOX < stages * BOX, term + BOX, 0u32);
        ring.advance();
    }
}

/// Jobs are numbered by product, then by matrix, then by tile, and are taken in that order. So a job
/// waits only for jobs that some cube is working on, however few cubes the device runs at a time.
#[cube]
pub fn run(shared: &mut [u32], cube: &Cube, factors: &[u32], words: &[u32], stack: &Stack) {
    let count = stack.count as u32;
    let mut ring = Ring::start();
    let mut job = ptx::take_next(cube.signals.next_job());
    cube.signals.acquire_maps();
    // The tiles that each matrix has in the earlier products.
    let mut earlier = 0u32;
    for index in 0..comptime!(cube.program.instructions().len() as u32) {
        let instruction = Fetched::at(index, comptime!(cube.program));
        let tiles = tiles_of(cube, &instruction);
        while job < (earlier + tiles) * count {
            let within = job - earlier * count;
            let matrix = within / tiles;
            let ticket =
                ticket_for(cube, &instruction, matrix, within % tiles, factors, words, stack);
            let mut finished = ptx::acquire(cube.signals.finished(matrix));
            while finished < MULTIPLIERS * earlier {
                finished = ptx::acquire(cube.signals.finished(matrix));
            }
            ptx::fence_global();
            load_tile(shared, cube, &mut ring, &ticket);
            job = ptx::take_next(cube.signals.next_job());
        }
        earlier += tiles;
    }

    let last = Ticket {
        instruction: Fetched { word: 0u32 },
        matrix: 0u32,
        row: 0u32,
        column: 0u32,
        boxes: 0u32,
        weights: Weights { scale: 0.0f32, of_left: 0.0f32, of_diagonal: 0.0f32 },
    };
    ptx::barrier_wait(cube.emptied(ring.stage), ring.parity ^ 1);
    last.write(shared, ring.stage);
    ptx::arrive(cube.filled(ring.stage));
}
