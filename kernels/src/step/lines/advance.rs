//! Moves on the state of each tensor's [lines](crate::tile::lines), from the
//! [sums](crate::step::lines::sums) of their pieces. There are up to three launches: the new state,
//! each matrix's mean, and the terms. None reads a gradient. Every sum has a fixed order.

use cubecl::prelude::*;

use crate::reduce::squares::{MIDDLE, Squares};
use crate::reduce::sum::team_sum;
use crate::rules::Factored;
use crate::step::update::factors_of;
use crate::tile::lines::{LineKind, Lines};
use crate::tile::table::{Records, field, word};
use crate::tile::walk::{Team, member, team_jobs};
use crate::tile::words::Words;

/// The range of `0..count` that job number `job` takes, of `jobs` jobs. The range may be empty.
#[cube]
pub(super) fn share_of(count: usize, job: usize, jobs: usize) -> (usize, usize) {
    let each = count.div_ceil(jobs);
    (job * each, min((job + 1) * each, count))
}

#[cube]
fn sum_in_runs(
    numbers: &[f32],
    first: usize,
    count: usize,
    pitch: usize,
    #[comptime] run: usize,
) -> f32 {
    let mut sum = 0.0f32;
    for start in range_stepped(0usize, count, run) {
        let mut of_run = 0.0f32;
        #[unroll]
        for term in 0..run {
            // A branch around the load would make each load wait for the previous load.
            let value = numbers[first + min(start + term, count - 1) * pitch];
            of_run += select(start + term < count, value, 0.0f32);
        }
        sum += of_run;
    }
    sum
}

/// The sum of `count` numbers from `first` on, which are `pitch` apart. A long sum waits for memory once in each run.
#[cube]
fn sum_of_terms(numbers: &[f32], first: usize, count: usize, pitch: usize) -> f32 {
    if count > 16 {
        sum_in_runs(numbers, first, count, pitch, 32usize)
    } else {
        sum_in_runs(numbers, first, count, pitch, 4usize)
    }
}

/// Gives its new state to each line whose sums are in the scratch memory. `state` binds the array
/// for rows, and any array for columns. Each segment has `each` jobs.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn advance_lines<U: Factored>(
    scratch: &mut [f32],
    state: &mut Words,
    all_factors: &[u32],
    words: &[u32],
    records: &Records,
    each: usize,
    #[comptime] coefficients: usize,
    #[comptime] kind: LineKind,
    #[comptime] team: Team,
) {
    let (first_job, end_job) = team_jobs(records.count * each, team);
    let arrays = state.count();
    for job in first_job..end_job {
        let record = records.index(job / each);
        let lines = Lines::of(words, record, kind);
        let (step, factors) =
            factors_of(all_factors, word(words, record + field::PART), coefficients);
        #[unroll]
        for array in 0..arrays {
            let is_row = array == 0;
            let count = select(is_row, lines.all_rows(), lines.all_columns());
            let sums = select(is_row, lines.row_sums(0), lines.column_sums(0));
            let pieces =
                lines.kept_sums(select(is_row, lines.panels_across(), lines.panels_down()));
            let len = select(is_row, lines.columns, lines.rows) as f32;
            let origin = select(is_row, lines.row_origin, lines.column_origin);
            let work = select(step != 0 && pieces != 0, count, 0);
            let (first, end) = share_of(work, job % each, each);
            for line in range_stepped(first + member(team), end, comptime!(team.units)) {
                let mean_square = sum_of_terms(&*scratch, sums + line, pieces, count) / len;
                let old = f32::reinterpret(state.word(array, origin + line));
                let new = U::line(old, mean_square, &factors.k);
                state.set_word(array, origin + line, u32::reinterpret(new));
            }
        }
    }
}

/// Writes the mean of the rows' state in each matrix. Each segment has `each` jobs.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn mean_of_rows(
    scratch: &mut [f32],
    row_state: &[f32],
    words: &[u32],
    records: &Records,
    each: usize,
    #[comptime] kind: LineKind,
    #[comptime] team: Team,
) {
    let (first_job, end_job) = team_jobs(records.count * each, team);
    for job in first_job..end_job {
        let lines = Lines::of(words, records.index(job / each), kind);
        let unit = member(team);
        let rows = lines.rows;
        let means = lines.first_mean();
        let (first, end) = share_of(lines.matrices, job % each, each);
        // A tall matrix gets a team, and any other matrix gets a unit.
        let may_be_tall = comptime!(kind.short_rows.is_none() && !team.solo());
        let mut is_tall = false;
        if comptime!(may_be_tall) {
            is_tall = rows > team.units;
        }
        for matrix in range_stepped(first + unit, select(is_tall, 0, end), comptime!(team.units)) {
            let start = lines.row_origin + matrix * rows;
            let sum = if comptime!(kind.short_rows.is_some()) {
                sum_in_runs(row_state, start, rows, 1, comptime!(kind.short_rows.unwrap_or(1)))
            } else {
                sum_of_terms(row_state, start, rows, 1)
            };
            scratch[means + matrix] = sum / rows as f32;
        }
        if comptime!(may_be_tall) {
            for matrix in first..select(rows > team.units, end, 0) {
                let start = lines.row_origin + matrix * rows + unit;
                let count = (rows - unit).div_ceil(team.units);
                let pitch = comptime!(team.units).runtime();
                let mut own = Squares::zeroed();
                own.insert(MIDDLE, sum_of_terms(row_state, start, count, pitch));
                let sum = team_sum(own, team).extract(MIDDLE);
                if unit == 0 {
                    scratch[means + matrix] = sum / rows as f32;
                }
                sync_cube();
            }
        }
    }
}

/// Writes the term of each line. The arguments are those of [`advance_lines()`].
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn terms_of_lines<U: Factored>(
    scratch: &mut [f32],
    state: &mut Words,
    all_factors: &[u32],
    words: &[u32],
    records: &Records,
    each: usize,
    #[comptime] coefficients: usize,
    #[comptime] kind: LineKind,
    #[comptime] team: Team,
) {
    let (first_job, end_job) = team_jobs(records.count * each, team);
    let arrays = state.count();
    for job in first_job..end_job {
        let record = records.index(job / each);
        let lines = Lines::of(words, record, kind);
        let (_step, factors) =
            factors_of(all_factors, word(words, record + field::PART), coefficients);
        let (first, end) = share_of(lines.all_rows(), job % each, each);
        for row in range_stepped(first + member(team), end, comptime!(team.units)) {
            let own = f32::reinterpret(state.word(0, lines.row_origin + row));
            let mut mean = own;
            if comptime!(kind.keeps_means()) {
                mean = scratch[lines.first_mean() + row / lines.rows];
            }
            scratch[lines.first + row] = U::row_term(own, mean, &factors.k);
        }
        if comptime!(arrays == 2) {
            let (first, end) = share_of(lines.all_columns(), job % each, each);
            for column in range_stepped(first + member(team), end, comptime!(team.units)) {
                let own = f32::reinterpret(state.word(1, lines.column_origin + column));
                scratch[lines.first + lines.all_rows() + column] = U::column_term(own, &factors.k);
            }
        }
    }
}
