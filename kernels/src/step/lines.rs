//! Moves on the state of each tensor's [lines](crate::tile::lines), in four launches: sums over panels, the new
//! state, each matrix's mean, and the rows' terms. An element moves the size of its gradient. Every sum has a fixed order.

use cubecl::prelude::*;

use crate::number::format::{Format, UPPER_HALF, widen};
use crate::number::order::settled_one;
use crate::reduce::squares::{MIDDLE, Squares};
use crate::reduce::sum::team_sum;
use crate::rules::Factored;
use crate::step::update::factors_of;
use crate::tile::lines::{Lines, PANEL_COLUMNS, PANEL_ROWS, PANEL_TILES};
use crate::tile::slots::choose;
use crate::tile::table::{Records, Segment, Tiles, field, tiles_of, word};
use crate::tile::walk::{Team, member, team_jobs};
use crate::tile::words::Words;

/// The units that share a row of a panel, and the columns that each of them takes.
const ACROSS: usize = 32;
const EACH: usize = PANEL_COLUMNS / ACROSS;

/// One panel of a gradient.
#[derive(CubeType)]
struct Panel {
    slot: u32,
    /// The index of its first element, and the distance between its rows.
    first: usize,
    pitch: usize,
    /// Its size, which is smaller at the matrix's edge.
    rows: usize,
    columns: usize,
    /// Where its sums go.
    row_sums: usize,
    column_sums: usize,
    scale: f32,
    second_scale: f32,
}

#[cube]
impl Panel {
    /// The squares of [`EACH`] elements of a row, which are [`ACROSS`] apart. Past the panel's edge they are 0.
    fn squares(
        &self,
        grads: &Words,
        row: usize,
        column: usize,
        #[comptime] format: Format,
    ) -> Sequence<f32> {
        let start = self.first + min(row, self.rows - 1) * self.pitch;
        let (mut loaded, mut squares) = (Array::<u32>::new(EACH), Sequence::<f32>::new());
        choose(self.slot, grads.count(), |slot| {
            #[unroll]
            for own in 0..EACH {
                let index = start + min(column + own * ACROSS, self.columns - 1);
                loaded[own] = grads
                    .word(slot, if comptime!(format == Format::F32) { index } else { index / 2 });
            }
        });
        #[unroll]
        for own in 0..EACH {
            let mut bits = loaded[own];
            if comptime!(format != Format::F32) {
                bits = select((start + column) % 2 == 1, bits & UPPER_HALF, bits << 16);
            }
            let value = widen::<Const<1>>(Vector::new(bits), format).extract(0usize);
            let scaled = settled_one(settled_one(value * self.scale) * self.second_scale);
            let is_inside = row < self.rows && column + own * ACROSS < self.columns;
            squares.push(select(is_inside, scaled * scaled, 0.0f32));
        }
        squares
    }

    fn sum_alone(&self, scratch: &mut [f32], grads: &Words, #[comptime] format: Format) {
        let mut of_columns = Array::<f32>::new(PANEL_COLUMNS);
        for column in 0..PANEL_COLUMNS {
            of_columns[column] = 0.0;
        }
        for row in 0..self.rows {
            let mut of_row = 0.0f32;
            for column in 0..min(self.columns, ACROSS) {
                let squares = self.squares(grads, row, column, format);
                let mut of_these = 0.0f32;
                #[unroll]
                for own in 0..EACH {
                    of_these += squares[own];
                    of_columns[column + own * ACROSS] += squares[own];
                }
                of_row += of_these;
            }
            scratch[self.row_sums + row] = of_row;
        }
        for column in 0..self.columns {
            scratch[self.column_sums + column] = of_columns[column];
        }
    }

    fn sum_together(
        &self,
        scratch: &mut [f32],
        grads: &Words,
        #[comptime] format: Format,
        #[comptime] team: Team,
    ) {
        let mut shared = Shared::<[f32]>::new_slice(comptime!(PANEL_ROWS * ACROSS));
        let (unit, down) = (member(team), comptime!(team.units / ACROSS));
        let mut of_columns = Array::<f32>::new(EACH);
        #[unroll]
        for own in 0..EACH {
            of_columns[own] = 0.0;
        }
        // Two rows at a time keep 64 bytes in flight for each unit.
        for first in range_stepped(unit / ACROSS, self.rows, comptime!(2 * down)) {
            #[unroll]
            for half in 0..2usize {
                let (row, mut of_row) = (first + half * down, 0.0f32);
                let squares = self.squares(grads, row, unit % ACROSS, format);
                #[unroll]
                for own in 0..EACH {
                    of_row += squares[own];
                    of_columns[own] += squares[own];
                }
                shared[row * ACROSS + unit % ACROSS] = of_row;
            }
        }
        sync_cube();
        for row in range_stepped(unit, self.rows, comptime!(team.units)) {
            let mut sum = 0.0f32;
            // Each row begins at another term, so that neighbouring units read different banks.
            for term in 0..ACROSS {
                sum += shared[row * ACROSS + (row + term) % ACROSS];
            }
            scratch[self.row_sums + row] = sum;
        }
        sync_cube();
        #[unroll]
        for own in 0..EACH {
            shared[unit / ACROSS * PANEL_COLUMNS + unit % ACROSS + own * ACROSS] = of_columns[own];
        }
        sync_cube();
        for column in range_stepped(unit, self.columns, comptime!(team.units)) {
            let mut sum = 0.0f32;
            for term in 0..down {
                sum += shared[term * PANEL_COLUMNS + column];
            }
            scratch[self.column_sums + column] = sum;
        }
        sync_cube();
    }
}

/// Sums the squares of the gradients over each row and each column of each panel. A job is [`PANEL_TILES`] tiles, and
/// a segment's panels are shared out among its tiles.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn sum_panels(
    scratch: &mut [f32],
    grads: &Words,
    all_factors: &[u32],
    words: &[u32],
    tiles: &Tiles,
    #[comptime] coefficients: usize,
    #[comptime] format: Format,
    #[comptime] team: Team,
) {
    let (first_job, end_job) = team_jobs(tiles.count.div_ceil(PANEL_TILES), team);
    for job in first_job..end_job {
        let (mut tile, end) = (job * PANEL_TILES, min((job + 1) * PANEL_TILES, tiles.count));
        while tile < end {
            let segment = Segment::of_tile(words, tiles, tile);
            let (_step, factors) = factors_of(all_factors, segment.part, coefficients);
            let lines = Lines::of(words, segment.record);
            let (across, down) = (lines.panels_across(), lines.panels_down());
            let (panels, grads) =
                (lines.matrices * down * across, grads.for_slot(segment.grad.slot, team));
            let of_segment = tiles_of(words, segment.record);
            let ours = min(end - tile, of_segment - segment.tile);
            tile += ours;
            // One tile in `apart` stands for `each` panels.
            let (apart, each) = (max(of_segment / max(panels, 1), 1), panels.div_ceil(of_segment));
            let first_panel = segment.tile.div_ceil(apart) * each;
            for index in first_panel..min((segment.tile + ours).div_ceil(apart) * each, panels) {
                let (x, y, matrix) =
                    (index % across, index / across % down, index / (across * down));
                let (row, column) = (matrix * lines.rows + y * PANEL_ROWS, x * PANEL_COLUMNS);
                let panel = Panel {
                    slot: segment.grad.slot,
                    first: segment.grad.index + segment.span.start + row * lines.columns + column,
                    pitch: lines.columns,
                    rows: min(lines.rows - y * PANEL_ROWS, PANEL_ROWS),
                    columns: min(lines.columns - column, PANEL_COLUMNS),
                    row_sums: lines.row_sums(x) + row,
                    column_sums: lines.column_sums(y) + matrix * lines.columns + column,
                    scale: factors.grad_scale,
                    second_scale: factors.second_scale,
                };
                if comptime!(team.solo()) {
                    panel.sum_alone(scratch, &grads, format);
                } else {
                    panel.sum_together(scratch, &grads, format, team);
                }
            }
        }
    }
}

#[cube]
fn sum_in_runs(
    scratch: &[f32],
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
            let value = scratch[first + min(start + term, count - 1) * pitch];
            of_run += select(start + term < count, value, 0.0f32);
        }
        sum += of_run;
    }
    sum
}

/// The sum of `count` numbers from `first` on, which are `pitch` apart. A long sum waits for memory once in each run.
#[cube]
fn sum_of_terms(scratch: &[f32], first: usize, count: usize, pitch: usize) -> f32 {
    if count > 16 {
        sum_in_runs(scratch, first, count, pitch, 32usize)
    } else {
        sum_in_runs(scratch, first, count, pitch, 4usize)
    }
}

/// Gives each line its new state. The scratch memory gets a copy of each row's state, and each column's term.
/// `state` binds the array for rows, and any array for columns. Each segment has `each` jobs.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn advance_lines<U: Factored>(
    scratch: &mut [f32],
    state: &mut Words,
    all_factors: &[u32],
    words: &[u32],
    records: &Records,
    each: usize,
    #[comptime] coefficients: usize,
    #[comptime] team: Team,
) {
    let (first_job, end_job) = team_jobs(records.count * each, team);
    let arrays = state.count();
    for job in first_job..end_job {
        let record = records.index(job / each);
        let lines = Lines::of(words, record);
        let (step, factors) =
            factors_of(all_factors, word(words, record + field::PART), coefficients);
        #[unroll]
        for array in 0..arrays {
            let is_row = array == 0;
            let count = select(is_row, lines.all_rows(), lines.all_columns());
            let sums = select(is_row, lines.row_sums(0), lines.column_sums(0));
            let panels = select(is_row, lines.panels_across(), lines.panels_down());
            let len = select(is_row, lines.columns, lines.rows) as f32;
            let copy = lines.first + array * lines.all_rows();
            let origin = word(words, record + field::ROW_ORIGIN + array);
            let first = job % each * team.units + member(team);
            for line in range_stepped(first, select(step != 0, count, 0), each * team.units) {
                let mean_square = sum_of_terms(&*scratch, sums + line, panels, count) / len;
                let new = U::line(
                    f32::reinterpret(state.word(array, origin + line)),
                    mean_square,
                    &factors.k,
                );
                state.set_word(array, origin + line, u32::reinterpret(new));
                scratch[copy + line] = select(is_row, new, U::column_term(new, &factors.k));
            }
        }
    }
}

/// Writes the mean of the rows' state in each matrix. Each segment has `each` jobs.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn mean_of_rows(
    scratch: &mut [f32],
    words: &[u32],
    records: &Records,
    each: usize,
    #[comptime] team: Team,
) {
    let (first_job, end_job) = team_jobs(records.count * each, team);
    for job in first_job..end_job {
        let (lines, unit) = (Lines::of(words, records.index(job / each)), member(team));
        let (rows, means) = (lines.rows, lines.first_mean());
        // A filter is a stack of many tiny matrices, and each of those gets a unit. A tall matrix gets a team.
        let is_tall = rows > team.units;
        let first = job % each * team.units + unit;
        for matrix in range_stepped(first, select(is_tall, 0, lines.matrices), each * team.units) {
            scratch[means + matrix] =
                sum_of_terms(&*scratch, lines.first + matrix * rows, rows, 1) / rows as f32;
        }
        for matrix in range_stepped(job % each, select(is_tall, lines.matrices, 0), each) {
            let (first, count) =
                (lines.first + matrix * rows + unit, (rows - unit).div_ceil(team.units));
            let mut own = Squares::zeroed();
            own.insert(
                MIDDLE,
                sum_of_terms(&*scratch, first, count, comptime!(team.units).runtime()),
            );
            let sum = team_sum(own, team).extract(MIDDLE);
            if unit == 0 {
                scratch[means + matrix] = sum / rows as f32;
            }
            if comptime!(!team.solo()) {
                sync_cube();
            }
        }
    }
}

/// Turns the copy of each row's state into the row's term. Each segment has `each` jobs.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn terms_of_rows<U: Factored>(
    scratch: &mut [f32],
    all_factors: &[u32],
    words: &[u32],
    records: &Records,
    each: usize,
    #[comptime] coefficients: usize,
    #[comptime] team: Team,
) {
    let (first_job, end_job) = team_jobs(records.count * each, team);
    for job in first_job..end_job {
        let record = records.index(job / each);
        let lines = Lines::of(words, record);
        let (_step, factors) =
            factors_of(all_factors, word(words, record + field::PART), coefficients);
        let first = job % each * team.units + member(team);
        for row in range_stepped(first, lines.all_rows(), each * team.units) {
            let (state, mean) =
                (scratch[lines.first + row], scratch[lines.first_mean() + row / lines.rows]);
            scratch[lines.first + row] = U::row_term(state, mean, &factors.k);
        }
    }
}
