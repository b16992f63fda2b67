//! Puts the average of the weights in the place of the weights, and puts the weights back.
//!
//! A unit takes one word of the weights at a time, so no word has two writers.

use cubecl::prelude::*;

use crate::number::format::{Format, UPPER_HALF, float_of, nearest};
use crate::tile::walk::{TILE, Team, member, team_jobs};

/// One tensor's weights: `len` elements from index `first` on.
#[derive(CubeType, CubeLaunch)]
pub struct Run {
    pub first: usize,
    pub len: usize,
}

/// Replaces each weight by its number in `source`, which begins at index `origin`.
///
/// With `is_average`, `source` is an average in f32: it is rounded, and a weight whose average has not started
/// stays. Otherwise `source` has the weights' own format.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn replace_weights(
    weights: &mut [u32],
    source: &[u32],
    run: &Run,
    origin: usize,
    tiles: usize,
    #[comptime] format: Format,
    #[comptime] is_average: bool,
    #[comptime] team: Team,
) {
    let in_word = comptime!(if format == Format::F32 { 1usize } else { 2usize });
    let (first_word, end_word) = (run.first / in_word, (run.first + run.len).div_ceil(in_word));
    let (first, end) = team_jobs(tiles, team);
    for tile in first..end {
        let start = first_word + tile * TILE;
        for index in
            range_stepped(start + member(team), min(start + TILE, end_word), comptime!(team.units))
        {
            let mut word = weights[index];
            #[unroll]
            for half in 0..in_word {
                let element = index * in_word + half;
                if element >= run.first && element < run.first + run.len {
                    let place = origin + (element - run.first);
                    let mut bits =
                        source[if comptime!(is_average) { place } else { place / in_word }];
                    let mut is_taken = true;
                    if comptime!(is_average) {
                        is_taken = bits != 0;
                        bits = nearest(float_of::<Const<1>>(Vector::new(bits)), format)
                            .extract(0usize);
                    } else if comptime!(in_word == 2) {
                        bits = select(place % 2 == 1, bits, bits << 16);
                    }
                    if comptime!(in_word == 2) {
                        bits = select(
                            half == 1,
                            word & 0xffff | bits & UPPER_HALF,
                            word & UPPER_HALF | bits >> 16,
                        );
                    }
                    word = select(is_taken, bits, word);
                }
            }
            weights[index] = word;
        }
    }
}
