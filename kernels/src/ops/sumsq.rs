//! The sum of squares, `x[0]^2 + x[1]^2 + ...`. An element moves its own size.
//!
//! A first launch writes one partial sum for each chunk of tiles. A second launch adds them up.

use cubecl::prelude::*;

use crate::number::format::Format;
use crate::reduce::squares::{self, Lanes, Squares};
use crate::reduce::sum::{sum_of, team_sum};
use crate::reduce::tile_squares::tile_squares;
use crate::tile::memory::Origin;
use crate::tile::walk::{Span, Team, member, team_jobs};
use crate::tile::words::Words;

/// How one array is cut into runs, and each run into the chunks that teams take.
#[derive(CubeType, CubeLaunch)]
pub struct Runs {
    /// The index of the array's first element.
    pub offset: usize,
    pub len: usize,
    pub run_len: usize,
    pub chunks_in_run: usize,
    pub tiles_in_chunk: usize,
}

/// Writes the partial sum of each chunk of one array.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn measure_one<N: Size>(
    partials: &mut [Squares],
    x: &Words,
    runs: &Runs,
    chunks: usize,
    #[comptime] format: Format,
    #[comptime] team: Team,
) {
    let (first, end) = team_jobs(chunks, team);
    for chunk in first..end {
        let skipped = min(chunk / runs.chunks_in_run * runs.run_len, runs.len);
        let start = (runs.offset + skipped) % N::value();
        let span = Span { start, end: start + min(runs.run_len, runs.len - skipped), aligned: 1 };
        let at = Origin { slot: 0, index: runs.offset + skipped - start };
        let first_tile = chunk % runs.chunks_in_run * runs.tiles_in_chunk;
        let mut own = Lanes::<N>::zero();
        for tile in first_tile..first_tile + runs.tiles_in_chunk {
            own.merge(&tile_squares::<N>(x, &at, &span, tile, format, team));
        }
        let sum = team_sum(own.fold(), team);
        if member(team) == 0 {
            partials[chunk] = sum;
        }
    }
}

/// What [`finish()`] writes for a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sum {
    /// The plain sum of squares.
    Total,
    /// Its square root.
    Norm,
    /// The four lanes of its [`Squares`].
    Lanes,
}

/// Adds up each run's `chunks_in_run` partial sums, and writes the results from `offset` on.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn finish(
    out: &mut [f32],
    partials: &[Squares],
    offset: usize,
    chunks_in_run: usize,
    runs: usize,
    #[comptime] kind: Sum,
    #[comptime] team: Team,
) {
    let (first, end) = team_jobs(runs, team);
    for run in first..end {
        let start = run * chunks_in_run;
        let sum = sum_of(partials, start, start + chunks_in_run, team);
        if member(team) == 0 {
            if comptime!(kind == Sum::Total) {
                out[offset + run] = squares::total(sum);
            } else if comptime!(kind == Sum::Norm) {
                out[offset + run] = squares::norm(sum);
            } else {
                #[unroll]
                for lane in 0..4usize {
                    out[offset + run * 4 + lane] = sum.extract(lane);
                }
            }
        }
    }
}
