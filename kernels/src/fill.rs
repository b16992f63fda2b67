//! `x = value`. An element moves its own size.

use cubecl::prelude::*;

use crate::memory::{Place, Row, store};
use crate::slots::Slots;
use crate::walk::{Span, TILE, Team, share};

#[cube(launch_unchecked, address_type = "dynamic")]
pub fn fill<E: Numeric + LaunchArg, N: Size>(
    out: &mut Slots<E>,
    at: &Place,
    span: &Span,
    value: E,
    tiles: usize,
    #[comptime] team: Team,
) {
    let lanes = N::value();
    let width = comptime!(team.units * lanes);
    let value = Vector::<E, N>::new(value);
    let (first_tile, end) = share(tiles, team);
    for tile in first_tile..end {
        for first in range_stepped(tile * TILE, span.tile_end(tile), width) {
            if span.is_whole(first, width) {
                store(out, at, &Row::new(span, first, team, true), value);
            } else {
                store(out, at, &Row::new(span, first, team, false), value);
            }
        }
    }
}

/// Zeroes the first `count` words of `out`, without reading it.
#[cube(launch_unchecked)]
pub fn touch(out: &mut [u32], count: usize) {
    for word in 0..count {
        out[word] = 0;
    }
}
