//! Sums of [`Squares`] in a fixed order, with no atomics, so that a device repeats its bits.

use cubecl::prelude::*;

use crate::reduce::squares::{Squares, merged};
use crate::tile::walk::{Team, member};

/// The sum of every unit's `own` value. Only the team's first unit gets the sum, but every unit must make the call.
#[cube]
pub fn team_sum(own: Squares, #[comptime] team: Team) -> Squares {
    let mut sum = own;
    if comptime!(!team.solo()) {
        // Two levels, each of about sqrt(units) terms, need only two barriers.
        let leaders = comptime!(1usize << (team.units.ilog2() / 2));
        let mut shared = Shared::<[Squares]>::new_slice(team.units);
        let unit = member(team);
        shared[unit] = own;
        sync_cube();
        if unit < leaders {
            #[unroll]
            for other in 1..comptime!(team.units / leaders) {
                sum = merged(sum, shared[unit + other * leaders]);
            }
            shared[unit] = sum;
        }
        sync_cube();
        if unit == 0 {
            #[unroll]
            for other in 1..leaders {
                sum = merged(sum, shared[other]);
            }
        }
    }
    sum
}

/// Loads that a unit has in flight.
const BURST: usize = 8;
/// Terms that one accumulator takes in a row.
const RUN: usize = 64;

/// The sum of `partials[first..end]`, for the team's first unit. Every unit must make the call.
#[cube]
pub fn sum_of(partials: &[Squares], first: usize, end: usize, #[comptime] team: Team) -> Squares {
    team_sum(unit_sum(partials, first, end, team), team)
}

/// This unit's share of the sum of `partials[first..end]`.
///
/// Four levels of accumulators keep the error small up to millions of partials for each unit.
#[cube]
pub fn unit_sum(partials: &[Squares], first: usize, end: usize, #[comptime] team: Team) -> Squares {
    let burst = comptime!(team.units * BURST);
    let run = comptime!(burst * RUN);
    let lap = comptime!(run * RUN);
    let mut total = Squares::zeroed();
    for lap_start in range_stepped(first + member(team), end, lap) {
        let mut of_lap = Squares::zeroed();
        for run_start in range_stepped(lap_start, min(lap_start + lap, end), run) {
            let mut of_run = Squares::zeroed();
            for start in range_stepped(run_start, min(run_start + run, end), burst) {
                let mut of_burst = Squares::zeroed();
                #[unroll]
                for term in 0..BURST {
                    // A branch around the load would make each load wait for the previous load.
                    let index = start + comptime!(term * team.units);
                    let value = partials[min(index, end - 1)];
                    of_burst = merged(of_burst, select(index < end, value, Squares::zeroed()));
                }
                of_run = merged(of_run, of_burst);
            }
            of_lap = merged(of_lap, of_run);
        }
        total = merged(total, of_lap);
    }
    total
}
