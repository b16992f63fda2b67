//! How work is cut up: segments into tiles, and tiles into rows.
//!
//! A *segment* is a tensor or a range of one. A *team* owns one tile of it at a time, and takes it a *burst* at a
//! time. A burst is one or a few *rows*, each of which is one vector for each unit.

use cubecl::prelude::*;

use crate::number::lanes::{BLOCK_LANES, LaneOrder};

/// Elements in a tile.
pub const TILE: usize = 4096;

/// The units that share a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Team {
    /// A power of two. A team of several units is a whole cube. With 1, each unit of the cube works alone, with no
    /// barrier and no shared memory.
    pub units: usize,
    /// Whether a buffer of scalars may be read and written as one of vectors.
    pub vector_access: bool,
    /// Whether any array has fewer than 32 bits an element. A vector then has four lanes.
    pub narrow: bool,
    /// Whether the compiler takes instructions in NVIDIA's PTX.
    pub has_ptx: bool,
}

impl Team {
    /// Whether each unit works alone.
    pub fn solo(self) -> bool {
        self.units == 1
    }

    /// Whether the team is a thread of the CPU with narrow arrays. It takes their whole bursts [`WIDE_LANES`] at a time.
    pub fn goes_wide(self) -> bool {
        self.solo() && self.narrow
    }

    /// Whether the lanes of a vector in a whole burst are neighbouring elements.
    pub fn adjacent_lanes(self) -> bool {
        self.vector_access || self.narrow
    }
}

/// The burst of a narrow update. It is the same on every device, since it decides which elements share
/// a block and what noise each gets.
pub const NARROW_UNITS: usize = 64;
pub const NARROW_ROWS: usize = 4;
pub const NARROW_LANES: usize = BLOCK_LANES;
pub const NARROW_BURST: usize = NARROW_UNITS * NARROW_ROWS * NARROW_LANES;

/// The lanes of four neighbouring units of a narrow burst, side by side. They fill one register of AVX-512, two of AVX2
/// or four of NEON.
pub const WIDE_LANES: usize = 16;

/// The rows that are in flight together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Burst {
    pub team: Team,
    /// Vectors in a row.
    pub units: usize,
    pub rows: usize,
    /// The rows of a narrow burst that come before these, if it is taken a row at a time.
    pub rows_before: usize,
    /// Only a wide vector of a launch whose arrays all have 16 bits may have another order than that of memory.
    pub order: LaneOrder,
}

impl Burst {
    pub fn new(team: Team, rows: usize) -> Self {
        Self { team, units: team.units, rows, rows_before: 0, order: LaneOrder::InMemory }
    }

    pub fn of_update(team: Team, lanes: usize) -> Self {
        match team.narrow {
            true => {
                Self { units: NARROW_UNITS * NARROW_LANES / lanes, ..Self::new(team, NARROW_ROWS) }
            }
            false => Self::new(team, 1),
        }
    }

    /// Row number `row` of this burst, as a burst of its own.
    pub fn only_row(self, row: usize) -> Self {
        Self { rows: 1, rows_before: row, ..self }
    }

    /// Whether vectors of `lanes` are wider than those that the arrays are aligned for.
    pub fn is_wide(self, lanes: usize) -> bool {
        self.team.narrow && lanes > NARROW_LANES
    }

    pub fn positions(self, lanes: usize) -> usize {
        self.units * self.rows * lanes
    }
}

/// The positions `start..end` that a segment covers.
///
/// Position 0 is the last vector boundary at or before the first element, so that a segment which starts off a
/// boundary has one partial row, and aligned rows after it.
#[derive(CubeType, CubeLaunch, Clone, Copy)]
pub struct Span {
    pub start: usize,
    pub end: usize,
    /// Not 0 if position 0 is on a vector boundary in every array.
    pub aligned: u32,
}

#[cube]
impl Span {
    /// Whether `count` positions from `first` on can be moved with no guard.
    pub fn is_whole(&self, first: usize, count: usize) -> bool {
        self.aligned != 0 && first >= self.start && first + count <= self.end
    }

    /// The positions of the whole bursts of `width` among those from `start` to `end`. There may be none.
    pub fn whole_bursts(
        &self,
        start: usize,
        end: usize,
        #[comptime] width: usize,
    ) -> (usize, usize) {
        let first = select(start < self.start, start + width, start);
        (first, select(self.aligned != 0, end / width * width, 0))
    }

    /// The end of the positions that tile number `tile` holds.
    pub fn tile_end(&self, tile: usize) -> usize {
        min((tile + 1) * TILE, self.end)
    }
}

/// This unit's place in its team.
#[cube]
pub fn member(#[comptime] team: Team) -> usize {
    if comptime!(team.solo()) { 0usize.runtime() } else { UNIT_POS as usize }
}

/// The range of `0..jobs` that this unit's team takes.
///
/// A cube takes one job, and the hardware balances them. A unit that works alone is a thread of the host: it takes
/// one long run of jobs, which the CPU can prefetch.
#[cube]
pub fn team_jobs(jobs: usize, #[comptime] team: Team) -> (usize, usize) {
    if comptime!(team.solo()) {
        let each = jobs.div_ceil(CUBE_DIM as usize);
        let first = UNIT_POS as usize * each;
        (first, min(first + each, jobs))
    } else {
        (CUBE_POS, min(CUBE_POS + 1, jobs))
    }
}
