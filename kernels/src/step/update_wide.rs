//! The narrow update of one tile on the CPU, where one thread plays all units.
//!
//! The thread takes the bursts in the order of memory, and four neighbouring units at a time as one wide vector. The
//! blocks and the noise are those of [`update_tile`](super::update_tile). Where four units are not whole, or their
//! draft is dropped, each of them takes the guarded path alone.

use cubecl::prelude::*;

use crate::number::noise::Noise;
use crate::rules::Update;
use crate::step::update_tile::{Factors, Formats, Origins, fetch, hashes_of, update_rows};
use crate::tile::rows::UnitRows;
use crate::tile::state::State;
use crate::tile::walk::{Burst, NARROW_BURST, NARROW_LANES, NARROW_UNITS, TILE, Team, WIDE_LANES};
use crate::tile::words::Words;

const TOGETHER: usize = WIDE_LANES / NARROW_LANES;

/// Updates the vectors of `rows`, and returns whether it stored the result.
#[cube]
fn update_vectors<U: Update, N: Size>(
    weights: &mut Words,
    arrays: &mut Words,
    extras: &mut Words,
    grads: &Words,
    at: &Origins,
    factors: &Factors,
    noise: &Noise,
    rows: &UnitRows,
    of_tensor: usize,
    #[comptime] formats: Formats,
) -> bool {
    let lanes = N::value();
    let tile = rows.first / TILE;
    let blocks = comptime!(lanes / NARROW_LANES);
    let mut state = State::open(&*arrays, &at.state, tile, rows.unit, blocks, formats.state);
    let loaded = fetch::<N>(&*weights, &*arrays, &*extras, grads, &state, at, rows, formats);
    let hashes = hashes_of(noise, of_tensor, rows, blocks);
    let is_stored = update_rows::<U, N>(
        weights, arrays, extras, &loaded, &mut state, at, factors, rows, &hashes, formats,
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
    let wide = comptime!(Burst::of_update(team, WIDE_LANES));
    let single = comptime!(Burst::of_update(team, NARROW_LANES));
    for first in range_stepped(tile * TILE, at.span.tile_end(tile), NARROW_BURST) {
        let is_whole = at.span.is_whole(first, NARROW_BURST) && factors.second_scale == 1.0;
        for group in 0..NARROW_UNITS / TOGETHER {
            let mut is_stored = false;
            if is_whole {
                let rows = UnitRows::new(&at.span, first, group, wide, true);
                is_stored = update_vectors::<U, Const<WIDE_LANES>>(
                    weights, arrays, extras, grads, at, factors, noise, &rows, of_tensor, formats,
                );
            }
            // The end is known only at run time, so that no compiler unrolls the rare path.
            for unit in group * TOGETHER..select(is_stored, 0, (group + 1) * TOGETHER) {
                let rows = UnitRows::new(&at.span, first, unit, single, false);
                update_vectors::<U, Const<NARROW_LANES>>(
                    weights, arrays, extras, grads, at, factors, noise, &rows, of_tensor, formats,
                );
            }
        }
    }
}
