//! Sums the squares of the gradients along each tensor's [lines](crate::tile::lines).
//!
//! A team sums each panel of a large matrix. A small or thin matrix would leave most of a team
//! idle, so there one unit sums each piece of a line. An element moves the size of its gradient.
//! Every sum has a fixed order.

use cubecl::prelude::*;

use crate::number::format::{Format, UPPER_HALF, widen};
use crate::number::order::settled_one;
use crate::rules::Factored;
use crate::step::lines::advance::share_of;
use crate::step::update::factors_of;
use crate::tile::lines::{LineKind, Lines, PANEL_COLUMNS, PANEL_ROWS, PANEL_TILES, SHORT};
use crate::tile::slots::choose;
use crate::tile::table::{Segment, Tiles, tiles_of};
use crate::tile::walk::{Team, member, team_jobs};
use crate::tile::words::Words;

/// The two factors that unscale and clip a gradient.
#[derive(CubeType)]
struct Scales {
    first: f32,
    second: f32,
}

#[cube]
impl Scales {
    /// The square of the scaled element number `index`, given the `word` that holds the element.
    fn square(&self, word: u32, index: usize, #[comptime] format: Format) -> f32 {
        let mut bits = word;
        if comptime!(format != Format::F32) {
            bits = select(index % 2 == 1, word & UPPER_HALF, word << 16);
        }
        let value = widen::<Const<1>>(Vector::new(bits), format).extract(0usize);
        let scaled = settled_one(settled_one(value * self.first) * self.second);
        scaled * scaled
    }
}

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
    scales: Scales,
}

#[cube]
impl Panel {
    /// The squares of [`EACH`] elements of a row, which are [`ACROSS`] apart. Past the panel's edge
    /// they are 0.
    fn squares(
        &self,
        grads: &Words,
        row: usize,
        column: usize,
        #[comptime] format: Format,
    ) -> Sequence<f32> {
        let start = self.first + min(row, self.rows - 1) * self.pitch;
        let mut loaded = Array::<u32>::new(EACH);
        let mut squares = Sequence::<f32>::new();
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
            let square = self.scales.square(loaded[own], start + column, format);
            let is_inside = row < self.rows && column + own * ACROSS < self.columns;
            squares.push(select(is_inside, square, 0.0f32));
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
        let unit = member(team);
        let down = comptime!(team.units / ACROSS);
        let mut of_columns = Array::<f32>::new(EACH);
        #[unroll]
        for own in 0..EACH {
            of_columns[own] = 0.0;
        }
        // Two rows at a time keep 64 bytes in flight for each unit.
        for first in range_stepped(unit / ACROSS, self.rows, comptime!(2 * down)) {
            #[unroll]
            for half in 0..2usize {
                let row = first + half * down;
                let mut of_row = 0.0f32;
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

/// Sums the squares of the gradients over each row and each column of each panel. A job is
/// [`PANEL_TILES`] tiles, and a segment's panels are shared out among its tiles.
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
        let mut tile = job * PANEL_TILES;
        let end = min((job + 1) * PANEL_TILES, tiles.count);
        while tile < end {
            let segment = Segment::of_tile(words, tiles, tile);
            let (_step, factors) = factors_of(all_factors, segment.part, coefficients);
            let lines = Lines::of(words, segment.record, comptime!(LineKind::default()));
            let across = lines.panels_across();
            let down = lines.panels_down();
            let panels = lines.matrices * down * across;
            let grads = grads.for_slot(segment.grad.slot, words);
            let of_segment = tiles_of(words, segment.record);
            let ours = min(end - tile, of_segment - segment.tile);
            tile += ours;
            // One tile in `apart` stands for `each` panels.
            let apart = max(of_segment / max(panels, 1), 1);
            let each = panels.div_ceil(of_segment);
            let first_panel = segment.tile.div_ceil(apart) * each;
            for index in first_panel..min((segment.tile + ours).div_ceil(apart) * each, panels) {
                let x = index % across;
                let y = index / across % down;
                let matrix = index / (across * down);
                let row = matrix * lines.rows + y * PANEL_ROWS;
                let column = x * PANEL_COLUMNS;
                let panel = Panel {
                    slot: segment.grad.slot,
                    first: segment.grad.index + segment.span.start + row * lines.columns + column,
                    pitch: lines.columns,
                    rows: min(lines.rows - y * PANEL_ROWS, PANEL_ROWS),
                    columns: min(lines.columns - column, PANEL_COLUMNS),
                    row_sums: lines.row_sums(x) + row,
                    column_sums: lines.column_sums(y) + matrix * lines.columns + column,
                    scales: Scales { first: factors.grad_scale, second: factors.second_scale },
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

/// One piece of a line: `len` elements of a gradient from `first` on, which are `pitch` apart.
#[derive(CubeType)]
struct Piece {
    first: usize,
    len: usize,
    pitch: usize,
    /// Its line, counted over the whole tensor.
    line: usize,
    /// Where its sum goes in the scratch memory, if the line has several pieces.
    sum: usize,
}

#[cube]
impl Piece {
    /// Piece number `index` of the rows, in the order of memory.
    fn of_row(lines: &Lines, index: usize) -> Piece {
        let line = index / lines.panels_across();
        let across = index - line * lines.panels_across();
        let column = across * PANEL_COLUMNS;
        Piece {
            first: line * lines.columns + column,
            len: min(lines.columns - column, PANEL_COLUMNS),
            pitch: 1usize,
            line,
            sum: lines.row_sums(across) + line,
        }
    }

    /// Piece number `index` of the columns. Neighbouring pieces lie side by side in memory.
    fn of_column(lines: &Lines, index: usize) -> Piece {
        let band = index / lines.columns;
        let column = index - band * lines.columns;
        let matrix = band / lines.panels_down();
        let down = band - matrix * lines.panels_down();
        let row = down * PANEL_ROWS;
        let line = matrix * lines.columns + column;
        Piece {
            first: (matrix * lines.rows + row) * lines.columns + column,
            len: min(lines.rows - row, PANEL_ROWS),
            pitch: lines.columns,
            line,
            sum: lines.column_sums(down) + line,
        }
    }

    /// The sum of the piece's squares. `run` loads are in flight together.
    fn sum_of_squares(
        &self,
        grads: &Words,
        segment: &Segment,
        scales: &Scales,
        #[comptime] run: usize,
        #[comptime] format: Format,
    ) -> f32 {
        let first = segment.grad.index + segment.span.start + self.first;
        let mut sum = 0.0f32;
        for start in range_stepped(0usize, self.len, run) {
            let mut loaded = Array::<u32>::new(run);
            choose(segment.grad.slot, grads.count(), |slot| {
                #[unroll]
                for own in 0..run {
                    let index = first + min(start + own, self.len - 1) * self.pitch;
                    let place = if comptime!(format == Format::F32) { index } else { index / 2 };
                    loaded[own] = grads.word(slot, place);
                }
            });
            let mut of_run = 0.0f32;
            #[unroll]
            for own in 0..run {
                let square = scales.square(loaded[own], first + (start + own) * self.pitch, format);
                of_run += select(start + own < self.len, square, 0.0f32);
            }
            sum += of_run;
        }
        sum
    }
}

/// Sums the squares of the gradients over each piece of each line. A line of one piece gets its
/// new state at once, and the sums of other lines go to the scratch memory.
///
/// `state` binds the array for rows, and any array for columns. A job is a tile, and a segment's
/// pieces are shared out among its tiles.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn sum_pieces<U: Factored>(
    scratch: &mut [f32],
    state: &mut Words,
    grads: &Words,
    all_factors: &[u32],
    words: &[u32],
    tiles: &Tiles,
    #[comptime] coefficients: usize,
    #[comptime] format: Format,
    #[comptime] kind: LineKind,
    #[comptime] team: Team,
) {
    let (first_job, end_job) = team_jobs(tiles.count, team);
    let arrays = state.count();
    for job in first_job..end_job {
        let segment = Segment::of_tile(words, tiles, job);
        let (step, factors) = factors_of(all_factors, segment.part, coefficients);
        let scales = Scales { first: factors.grad_scale, second: factors.second_scale };
        let lines = Lines::of(words, segment.record, kind);
        let grads = grads.for_slot(segment.grad.slot, words);
        #[unroll]
        for array in 0..arrays {
            let is_row = comptime!(array == 0);
            let short = comptime!(if is_row { kind.short_columns } else { kind.short_rows });
            let run = comptime!(short.unwrap_or(SHORT));
            let count = select(array == 0, lines.all_rows(), lines.all_columns());
            let pieces = select(array == 0, lines.panels_across(), lines.panels_down());
            let len = select(array == 0, lines.columns, lines.rows) as f32;
            let origin = select(array == 0, lines.row_origin, lines.column_origin);
            let work = select(step != 0, count * pieces, 0);
            let (first, end) = share_of(work, segment.tile, tiles_of(words, segment.record));
            for index in range_stepped(first + member(team), end, comptime!(team.units)) {
                let piece = if comptime!(is_row) {
                    Piece::of_row(&lines, index)
                } else {
                    Piece::of_column(&lines, index)
                };
                // This load comes first, so that it is in flight with those of the gradient.
                let old = f32::reinterpret(state.word(array, origin + piece.line));
                let sum = piece.sum_of_squares(&grads, &segment, &scales, run, format);
                if pieces == 1 {
                    let new = U::line(old, sum / len, &factors.k);
                    state.set_word(array, origin + piece.line, u32::reinterpret(new));
                } else {
                    scratch[piece.sum] = sum;
                }
            }
        }
    }
}
