//! The table that tells a launch over many segments what each tile is.
//!
//! It is one array of indices. A segment has a record of [`field::COUNT`] words, and a tile has one
//! word, which is the index of its segment's record. The host writes the records, and [`index_tiles()`] the tiles' words.
//! The records are followed by [entries](entry), and those by the [address](crate::tile::address) of each allocation that is not bound.

use cubecl::prelude::*;

use crate::tile::memory::Origin;
use crate::tile::walk::{Span, Team, member, team_jobs};

/// The place of each word in a segment's record.
pub mod field {
    pub const START: usize = 0;
    pub const END: usize = 1;
    pub const ALIGNED: usize = 2;
    /// The index of the word of the segment's first tile.
    pub const FIRST_TILE: usize = 3;
    /// The index, in its slab, of the part whose step count and factors the segment takes.
    pub const PART: usize = 4;
    /// A *slot* is the number of an allocation among those of its argument, or else the index of its address.
    pub const WEIGHTS_SLOT: usize = 5;
    pub const WEIGHTS_ORIGIN: usize = 6;
    pub const GRAD_SLOT: usize = 7;
    pub const GRAD_ORIGIN: usize = 8;
    pub const STATE_ORIGIN: usize = 9;
    pub const MASTER_ORIGIN: usize = 10;
    pub const AVERAGE_ORIGIN: usize = 11;
    /// The tiles of the tensor that come before the segment.
    pub const TILES_BEFORE: usize = 12;
    /// The halves of the key of the tensor's noise.
    pub const KEY_LOW: usize = 13;
    pub const KEY_HIGH: usize = 14;
    /// The index after that of the segment's last tile.
    pub const END_TILE: usize = 15;
    /// The further words are only for rules with a survey. The tensor is a stack of matrices of this size.
    pub const ROWS: usize = 16;
    pub const COLUMNS: usize = 17;
    /// The index of the record of the tensor's first part, and that of its next part or 0.
    pub const FIRST_PART: usize = 18;
    pub const NEXT_PART: usize = 19;
    /// Where the partial sums of the survey begin in the scratch memory, counted in sums.
    pub const SURVEY: usize = 20;
    /// Where the [lines](crate::tile::lines) begin in the scratch memory.
    pub const LINES: usize = 21;
    /// Where the tensor begins in the state arrays for rows and for columns. An array for its outputs
    /// counts as that for rows.
    pub const ROW_ORIGIN: usize = 22;
    pub const COLUMN_ORIGIN: usize = 23;
    /// The origin in the work memory of an iteration.
    pub const WORK_ORIGIN: usize = 24;
    pub const COUNT: usize = 25;
}

/// The place of each word in a segment's *entry*. The entries follow the records, in the same order.
pub mod entry {
    /// As [`field::PART`](super::field::PART).
    pub const PART: usize = 0;
    /// Where the values of its group begin among the controls.
    pub const GROUP: usize = 1;
    /// The index of its number in the state array that has one number for each tensor.
    pub const CARRIED: usize = 2;
    pub const COUNT: usize = 3;
}

/// Word number `index`. With 64-bit indices a word is two u32, the low half first.
#[cube]
pub fn word(words: &[u32], index: usize) -> usize {
    let bytes = usize::size();
    if comptime!(bytes == 4) {
        words[index] as usize
    } else {
        (words[2 * index] as u64 | (words[2 * index + 1] as u64) << 32) as usize
    }
}

#[cube]
fn set_word(words: &mut [u32], index: usize, word: usize) {
    let bytes = usize::size();
    if comptime!(bytes == 4) {
        words[index] = word as u32;
    } else {
        words[2 * index] = word as u32;
        words[2 * index + 1] = (word as u64 >> 32) as u32;
    }
}

/// The records of all segments: `count` of them, from word `first` on.
#[derive(CubeType, CubeLaunch)]
pub struct Records {
    pub first: usize,
    pub count: usize,
}

#[cube]
impl Records {
    /// The index of a segment's record.
    pub fn index(&self, segment: usize) -> usize {
        self.first + segment * field::COUNT
    }

    /// The first of a segment's tiles, and their end. The end is in bounds even if the records were never written, as
    /// in a capture that failed.
    pub fn tiles(&self, words: &[u32], segment: usize) -> (usize, usize) {
        let record = self.index(segment);
        let end = min(word(words, record + field::END_TILE), self.first);
        (min(word(words, record + field::FIRST_TILE), end), end)
    }
}

/// Writes the word of each tile. On the host, that would make a plan's cost grow with the elements.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn index_tiles(words: &mut [u32], records: &Records, #[comptime] team: Team) {
    let (first, end) = team_jobs(records.count, team);
    for segment in first..end {
        let (first_tile, end_tile) = records.tiles(&*words, segment);
        for tile in range_stepped(first_tile + member(team), end_tile, comptime!(team.units)) {
            set_word(words, tile, records.index(segment));
        }
    }
}

/// The tiles of one launch: `count` words of the table, from `first` on.
#[derive(CubeType, CubeLaunch)]
pub struct Tiles {
    pub first: usize,
    pub count: usize,
}

/// Where a launch begins, if it is one *stretch* of a pass over arrays that live on the host. In place of each such
/// array, the launch binds a window that holds some of it.
#[derive(CubeType, CubeLaunch)]
pub struct Stretch {
    /// The tiles of the pass that come before the launch's.
    pub tiles_before: usize,
    /// The index, in each kind of array, at which its window begins. An origin may wrap round below 0 by this.
    pub state: usize,
    pub master: usize,
    pub average: usize,
}

/// A segment's record, and one tile of it.
#[derive(CubeType)]
pub struct Segment {
    /// The index of the record.
    pub record: usize,
    pub span: Span,
    pub weights: Origin,
    pub grad: Origin,
    pub state: usize,
    pub master: usize,
    pub average: usize,
    pub part: usize,
    pub key_low: u32,
    pub key_high: u32,
    pub tiles_before: usize,
    /// The tile's number within the segment.
    pub tile: usize,
    /// The segment's tiles that come before the first tile of the pass.
    pub tiles_skipped: usize,
}

#[cube]
impl Segment {
    pub fn of_tile(words: &[u32], tiles: &Tiles, job: usize) -> Segment {
        let whole =
            Stretch { tiles_before: 0usize, state: 0usize, master: 0usize, average: 0usize };
        Segment::in_stretch(words, tiles, &whole, job)
    }

    pub fn in_stretch(words: &[u32], tiles: &Tiles, stretch: &Stretch, job: usize) -> Segment {
        let record = word(words, tiles.first + job);
        let first_tile = word(words, record + field::FIRST_TILE);
        Segment {
            record,
            span: Span {
                start: word(words, record + field::START),
                end: word(words, record + field::END),
                aligned: word(words, record + field::ALIGNED) as u32,
            },
            weights: Origin {
                slot: word(words, record + field::WEIGHTS_SLOT) as u32,
                index: word(words, record + field::WEIGHTS_ORIGIN),
            },
            grad: Origin {
                slot: word(words, record + field::GRAD_SLOT) as u32,
                index: word(words, record + field::GRAD_ORIGIN),
            },
            state: word(words, record + field::STATE_ORIGIN) - stretch.state,
            master: word(words, record + field::MASTER_ORIGIN) - stretch.master,
            average: word(words, record + field::AVERAGE_ORIGIN) - stretch.average,
            part: word(words, record + field::PART),
            key_low: word(words, record + field::KEY_LOW) as u32,
            key_high: word(words, record + field::KEY_HIGH) as u32,
            tiles_before: word(words, record + field::TILES_BEFORE),
            tile: tiles.first + job - first_tile,
            tiles_skipped: max(tiles.first - stretch.tiles_before, first_tile) - first_tile,
        }
    }
}

/// The number of tiles of the segment that has this record.
#[cube]
pub fn tiles_of(words: &[u32], record: usize) -> usize {
    word(words, record + field::END_TILE) - word(words, record + field::FIRST_TILE)
}
