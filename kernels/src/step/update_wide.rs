//! The narrow update of one tile on the CPU, where one thread plays all units.
//!
//! The thread takes four neighbouring units at a time, as one wide vector. The blocks and the noise are those of
//! [`update_tile`](super::update_tile). In a burst that is not whole, each unit takes the guarded path alone.

use cubecl::prelude::*;

use crate::number::lanes::LaneOrder;
use crate::number::noise::Noise;
use crate::rules::Update;
use crate::step::update_tile::{Factors, Formats, Origins, fetch, hashes_of, update_rows};
use crate::tile::memory::prefetch;
use crate::tile::rows::UnitRows;
use crate::tile::state::State;
use crate::tile::walk::{
    Burst, NARROW_BURST, NARROW_LANES, NARROW_ROWS, NARROW_UNITS, TILE, Team, WIDE_LANES,
};
use crate::tile::words::Words;

type Wide = Const<WIDE_LANES>;

/// The units in a wide vector, and the wide vectors in a row.
const TOGETHER: usize = WIDE_LANES / NARROW_LANES;
const GROUPS: usize = NARROW_UNITS / TOGETHER;
/// The elements that a group has of a burst.
const IN_GROUP: usize = NARROW_BURST / GROUPS;

/// Updates the vectors of `rows`, and returns whether it stored the result.
#[cube]
fn update_vectors<U: Update, N: Size>(
    weights: &mut Words,
    arrays: &mut Words,
    extras: &mut Words,
    grads: &Words,
    at: &Origins,
    factors: &Factors,
    rows: &UnitRows,
    hashes: Vector<u32, N>,
    #[comptime] formats: Formats,
) -> bool {
    let lanes = N::value();
    let tile = rows.first / TILE;
    let blocks = comptime!(lanes / NARROW_LANES);
    let mut state = State::open(&*arrays, &at.state, tile, rows.unit, blocks, formats.state);
    let loaded = fetch::<N>(&*weights, &*arrays, &*extras, grads, &state, at, rows, formats);
    let is_stored = update_rows::<U, N>(
        weights, arrays, extras, &loaded, &mut state, at, factors, rows, hashes, formats,
    );
    state.close(arrays, tile, rows.unit);
    is_stored
}

/// Updates tile number `tile` of a segment, which is tile number `of_tensor` of the whole tensor.
#[cube]
pub fn update_wide<U: Update>(
    weights: &mut Words,
    arrays: &mut Words,
    extras: &mut Words,
    grads: &Words,
    at: &Origins,
    factors: &Factors,
    noise: &Noise,
    tile: usize,
    of_tensor: usize,
    #[comptime] formats: Formats,
    #[comptime] team: Team,
) {
    let has_lines = comptime!(at.lines.len() > 0);
    let order = comptime!(match formats.are_all_halves() && !has_lines {
        true => LaneOrder::EvensFirst,
        false => LaneOrder::InMemory,
    });
    let wide = comptime!(Burst { order, ..Burst::of_update(team, WIDE_LANES) });
    let single = comptime!(Burst::of_update(team, NARROW_LANES));
    for first in range_stepped(tile * TILE, at.span.tile_end(tile), NARROW_BURST) {
        let is_whole = at.span.is_whole(first, NARROW_BURST) && factors.second_scale == 1.0;
        // A bit for each group of units whose result has been stored.
        let mut stored = 0u32;
        if is_whole {
            let mut hashes = Array::<Vector<u32, Wide>>::new(GROUPS);
            for group in 0..GROUPS {
                hashes[group] = hashes_of::<Wide>(noise, of_tensor, first, group, wide);
            }
            // A block of 8-bit state needs all its rows at once. Other arrays go in the order of memory.
            let passes = comptime!(if formats.state.in_blocks() { 1 } else { NARROW_ROWS });
            #[unroll]
            for pass in 0..passes {
                let burst = comptime!(if passes == 1 { wide } else { wide.only_row(pass) });
                let start = first + comptime!(pass * NARROW_BURST / NARROW_ROWS);
                for group in 0..GROUPS {
                    if comptime!(passes == 1) {
                        // The CPU cannot foresee this order, so the next burst is asked for in the order of memory.
                        let ahead =
                            min(first + NARROW_BURST + group * IN_GROUP, at.span.end - IN_GROUP);
                        prefetch(&*weights, &at.weights, ahead, IN_GROUP, formats.weights);
                        prefetch(grads, &at.grad, ahead, IN_GROUP, formats.grad);
                    }
                    let rows = UnitRows::new(&at.span, start, group, burst, true);
                    let is_stored = update_vectors::<U, Wide>(
                        weights,
                        arrays,
                        extras,
                        grads,
                        at,
                        factors,
                        &rows,
                        hashes[group],
                        formats,
                    );
                    stored |= u32::cast_from(is_stored) << group as u32;
                }
            }
        }
        // The end is known only at run time, so that no compiler unrolls the rare path.
        for unit in 0..select(stored == (1u32 << GROUPS as u32) - 1, 0, NARROW_UNITS) {
            if stored >> (unit / TOGETHER) as u32 & 1 == 0 {
                let rows = UnitRows::new(&at.span, first, unit, single, false);
                let hashes =
                    hashes_of::<Const<NARROW_LANES>>(noise, of_tensor, first, unit, single);
                update_vectors::<U, Const<NARROW_LANES>>(
                    weights, arrays, extras, grads, at, factors, &rows, hashes, formats,
                );
            }
        }
    }
}
