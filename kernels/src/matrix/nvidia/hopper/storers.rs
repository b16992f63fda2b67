//! The plane that has a multiplier's results copied to global memory, and then reports them as finished.

use cubecl::prelude::*;

use super::layout::{BOX, Cube, STAGES, Ticket, sixteen_at};
use crate::matrix::nvidia::ptx;
use crate::matrix::program::Form;

/// Stores the transpose of 16 by 16 elements. Their two quarters off the diagonal change places.
#[cube]
fn store_transposed(row: u32, quarters: &Array<u32>) {
    ptx::store_quarters_turned(row, quarters[0], quarters[2], quarters[1], quarters[3]);
}

/// Transposes the box at `address` in place.
#[cube]
fn transpose(address: u32) {
    let mut lower = Array::<u32>::new(4usize);
    let mut upper = Array::<u32>::new(4usize);
    #[unroll]
    for y in 0..4u32 {
        #[unroll]
        for x in 0..comptime!(y + 1) {
            ptx::load_quarters(&mut lower, sixteen_at(address, y, x));
            if comptime!(x < y) {
                ptx::load_quarters(&mut upper, sixteen_at(address, x, y));
                store_transposed(sixteen_at(address, y, x), &upper);
            }
            store_transposed(sixteen_at(address, x, y), &lower);
        }
    }
}

/// `pair`, with the elements that lie above the diagonal of its quarter replaced by their mirror images.
#[cube]
fn symmetric_pair(pair: u32) -> u32 {
    let row = UNIT_POS % 32 / 4;
    let column = UNIT_POS % 4 * 2;
    let kept = select(column <= row, 0xffffu32, 0u32) | select(column < row, 0xffff_0000u32, 0u32);
    pair & kept | ptx::transposed_pair(pair) & !kept
}

/// Replaces the upper triangle of the box at `address` with the mirror image of its lower triangle.
#[cube]
fn make_symmetric(address: u32) {
    let mut lower = Array::<u32>::new(4usize);
    #[unroll]
    for y in 0..4u32 {
        #[unroll]
        for x in 0..y {
            ptx::load_quarters(&mut lower, sixteen_at(address, y, x));
            store_transposed(sixteen_at(address, x, y), &lower);
        }
        let row = sixteen_at(address, y, y);
        ptx::load_quarters(&mut lower, row);
        let upper_right = ptx::transposed_pair(lower[1]);
        ptx::store_quarters(
            row,
            symmetric_pair(lower[0]),
            lower[1],
            upper_right,
            symmetric_pair(lower[3]),
        );
    }
}

/// Stores one row of boxes, and the mirror image of those that lie below a symmetric result's
/// diagonal. When it returns, the boxes may be overwritten.
#[cube]
fn store_row(cube: &Cube, ticket: &Ticket, multiplier: u32) {
    let is_leader = UNIT_POS % 32 == 0;
    let map = cube.signals.map(ticket.instruction.out());
    let (rows, columns) = cube.result_size(&ticket.instruction);
    let row = ticket.row + multiplier * BOX;
    let mut stored =
        select(row < rows, min((columns - ticket.column).div_ceil(BOX), ticket.boxes), 0u32);
    let mut mirrored = 0u32;
    if !ticket.instruction.is(Form::Back) {
        mirrored = min(stored, (row - ticket.column) / BOX);
        if mirrored < stored {
            stored = mirrored + 1;
            make_symmetric(cube.result(multiplier, mirrored));
            ptx::fence_shared();
            sync_plane();
        }
    }

    if is_leader {
        for across in 0..stored {
            let column = ticket.column + across * BOX;
            ptx::store_box(cube.result(multiplier, across), map, column, row, ticket.matrix);
        }
        ptx::wait_until_boxes_are_read();
    }
    sync_plane();
    for across in 0..mirrored {
        transpose(cube.result(multiplier, across));
        ptx::fence_shared();
        sync_plane();
        if is_leader {
            let column = ticket.column + across * BOX;
            ptx::store_box(cube.result(multiplier, across), map, row, column, ticket.matrix);
        }
    }
    if is_leader {
        ptx::wait_until_boxes_are_read();
    }
}

#[cube]
pub fn run(shared: &[u32], cube: &Cube, multiplier: u32) {
    let results = STAGES + multiplier;
    cube.signals.acquire_maps();
    let mut parity = 0u32;
    loop {
        ptx::barrier_wait(cube.filled(results), parity);
        parity ^= 1;
        let ticket = Ticket::read(shared, results);
        if ticket.boxes == 0 {
            break;
        }
        store_row(cube, &ticket, multiplier);
        if UNIT_POS % 32 == 0 {
            ptx::arrive(cube.emptied(results));
            ptx::wait_until_boxes_are_stored();
            ptx::fence_global();
            ptx::release_one(cube.signals.finished(ticket.matrix));
        }
        sync_plane();
    }
}
