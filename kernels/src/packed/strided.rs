//! Tables with any strides, and the copy that picks, reorders and repeats their rows.
//! A copied element moves 8 bytes.

use cubecl::prelude::*;

use crate::tile::slots::Slots;
use crate::tile::walk::{TILE, Team, member, team_jobs};

/// Where a table lies in an allocation.
#[derive(CubeType, CubeLaunch)]
pub struct Strided {
    pub origin: usize,
    pub row_stride: usize,
    pub column_stride: usize,
}

#[cube]
impl Strided {
    pub fn index(&self, row: usize, column: usize) -> usize {
        self.origin + row * self.row_stride + column * self.column_stride
    }
}

/// Which row of the source each row of the target takes.
#[derive(CubeType, CubeLaunch)]
pub struct RowNumbers {
    /// One allocation of row numbers, or none for rows in order.
    pub numbers: Slots<u32>,
    /// The index in `numbers` of the first row's number. With no allocation, it is the row number itself.
    pub first: usize,
    /// The numbers of the rows that the source holds. A target row with another number is left alone.
    pub source_start: usize,
    pub source_end: usize,
}

/// Fills `rows` rows of `width` columns of the target, in the order of its memory.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn copy_rows(
    target: &mut [f32],
    source: &[f32],
    picks: &RowNumbers,
    to: &Strided,
    from: &Strided,
    rows: usize,
    width: usize,
    #[comptime] team: Team,
) {
    let (first, end) = team_jobs((rows * width).div_ceil(TILE), team);
    for element in
        range_stepped(first * TILE + member(team), min(end * TILE, rows * width), team.units)
    {
        let downwards = to.row_stride < to.column_stride;
        let inner = select(downwards, rows, width);
        let row = select(downwards, element % inner, element / inner);
        let column = select(downwards, element / inner, element % inner);
        let mut number = picks.first + row;
        if comptime!(picks.numbers.len() == 1) {
            number = picks.numbers[0][number] as usize;
        }
        if number >= picks.source_start && number < picks.source_end {
            target[to.index(row, column)] = source[from.index(number - picks.source_start, column)];
        }
    }
}
