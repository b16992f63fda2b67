//! What the roles of a cube agree on: its shared memory, its barriers, and the tiles of a product.

use cubecl::prelude::*;

use crate::matrix::nvidia::ptx;
use crate::matrix::product::Weights;
use crate::matrix::program::{BUFFERS, Fetched, Form, Program};

/// Everything moves in *boxes* of 64 by 64 elements.
pub const BOX: u32 = 64;
pub const BOX_BYTES: u32 = BOX * BOX * 2;

/// A tile has a row of boxes for each multiplier. It is four boxes wide, or two where that is enough.
pub const MULTIPLIERS: u32 = 2;
pub const MOST_BOXES: u32 = 4;
pub const TILE_ROWS: u32 = MULTIPLIERS * BOX;
pub const TILE_COLUMNS: u32 = MOST_BOXES * BOX;

/// The loader's plane. Each multiplier has four of the planes before it, and each storer one after it.
pub const LOADER: u32 = 4 * MULTIPLIERS;
pub const UNITS: usize = 32 * (LOADER + 1 + MULTIPLIERS) as usize;

/// A stage holds 64 terms: the boxes of the left operand, and then those of the right operand.
pub const STAGES: u32 = 3;
const STAGE_BYTES: u32 = (MULTIPLIERS + MOST_BOXES) * BOX_BYTES;

/// Shared memory has the stages, each multiplier's finished boxes, the barriers and the tickets.
const RESULTS: u32 = STAGES * STAGE_BYTES;
const BARRIERS: u32 = RESULTS + MULTIPLIERS * MOST_BOXES * BOX_BYTES;
const TICKETS: u32 = BARRIERS + 16 * (STAGES + MULTIPLIERS);
const TICKET_WORDS: u32 = 8;
pub const SHARED_BYTES: usize = (TICKETS + 4 * TICKET_WORDS * (STAGES + MULTIPLIERS)) as usize;

pub const MAP_BYTES: u32 = 128;

/// What the cubes share in global memory: a map of each buffer, the number of the next job, and how
/// many rows of boxes each matrix has finished.
#[derive(CubeType)]
pub struct Signals {
    first: u64,
}

#[cube]
impl Signals {
    pub fn at(address: u64) -> Signals {
        let alignment = comptime!(MAP_BYTES as u64);
        Signals { first: address.div_ceil(alignment) * alignment }
    }

    pub fn map(&self, buffer: u32) -> u64 {
        self.first + (buffer * MAP_BYTES) as u64
    }

    pub fn next_job(&self) -> u64 {
        self.first + comptime!(BUFFERS as u64 * MAP_BYTES as u64)
    }

    pub fn finished(&self, matrix: u32) -> u64 {
        self.next_job() + (MAP_BYTES + 4 * matrix) as u64
    }

    pub fn acquire_maps(&self) {
        for buffer in 0..comptime!(BUFFERS as u32) {
            ptx::acquire_map(self.map(buffer));
        }
    }
}

/// The tiles of a symmetric result. Two rows of tiles are as high as a tile is wide, so both rows of
/// pair number `p` have `p + 1` tiles.
#[cube]
pub fn tiles_of_triangle(side: u32) -> u32 {
    let down = side.div_ceil(TILE_ROWS);
    (down / 2 + 1) * (down / 2 + down % 2)
}

#[cube]
pub fn tiles_of_grid(rows: u32, columns: u32) -> u32 {
    rows.div_ceil(TILE_ROWS) * columns.div_ceil(TILE_COLUMNS)
}

/// The most jobs of one matrix that can run at the same time.
pub fn tiles_of_largest_product(rows: usize, columns: usize) -> usize {
    tiles_of_grid(rows as u32, columns as u32) as usize
}

/// A job, as the loader hands it to the multipliers, and as they hand it to the storers.
#[derive(CubeType)]
pub struct Ticket {
    pub instruction: Fetched,
    pub matrix: u32,
    /// The tile's first row and first column.
    pub row: u32,
    pub column: u32,
    /// How many boxes wide the tile is. It is 0 when no job is left.
    pub boxes: u32,
    pub weights: Weights,
}

#[cube]
impl Ticket {
    /// Each stage has a place for a ticket, and so, after those, has each storer.
    pub fn write(&self, shared: &mut [u32], place: u32) {
        let first = (TICKETS / 4 + place * TICKET_WORDS) as usize;
        shared[first] = self.instruction.word;
        shared[first + 1] = self.matrix;
        shared[first + 2] = self.row;
        shared[first + 3] = self.column;
        shared[first + 4] = self.boxes;
        shared[first + 5] = u32::reinterpret(self.weights.scale);
        shared[first + 6] = u32::reinterpret(self.weights.of_left);
        shared[first + 7] = u32::reinterpret(self.weights.of_diagonal);
    }

    /// The whole plane must make the call. The broadcasts tell the assembler that it will not diverge.
    pub fn read(shared: &[u32], place: u32) -> Ticket {
        let first = (TICKETS / 4 + place * TICKET_WORDS) as usize;
        Ticket {
            instruction: Fetched { word: plane_broadcast(shared[first], 0u32) },
            matrix: shared[first + 1],
            row: plane_broadcast(shared[first + 2], 0u32),
            column: plane_broadcast(shared[first + 3], 0u32),
            boxes: plane_broadcast(shared[first + 4], 0u32),
            weights: Weights {
                scale: f32::reinterpret(shared[first + 5]),
                of_left: f32::reinterpret(shared[first + 6]),
                of_diagonal: f32::reinterpret(shared[first + 7]),
            },
        }
    }
}

/// A role's place in the ring of stages.
#[derive(CubeType)]
pub struct Ring {
    pub stage: u32,
    /// The parity of the number of laps.
    pub parity: u32,
}

#[cube]
impl Ring {
    pub fn start() -> Ring {
        Ring { stage: 0u32, parity: 0u32 }
    }

    pub fn advance(&mut self) {
        let is_last = self.stage == STAGES - 1;
        self.parity ^= u32::cast_from(is_last);
        self.stage = select(is_last, 0u32, self.stage + 1);
    }
}

#[derive(CubeType)]
pub struct Cube {
    /// The address of the shared memory.
    pub base: u32,
    pub signals: Signals,
    /// The sides of the matrices.
    pub short: u32,
    pub long: u32,
    #[cube(comptime)]
    pub program: Program,
}

#[cube]
impl Cube {
    /// Box number `index` of a stage.
    pub fn staged(&self, stage: u32, index: u32) -> u32 {
        self.base + stage * STAGE_BYTES + index * BOX_BYTES
    }

    /// Box number `index` of a multiplier's results.
    pub fn result(&self, multiplier: u32, index: u32) -> u32 {
        self.base + RESULTS + (multiplier * MOST_BOXES + index) * BOX_BYTES
    }

    /// The barriers that say that a place has been filled, and that it has been emptied. The places
    /// are numbered as for [`Ticket::write`].
    pub fn filled(&self, place: u32) -> u32 {
        self.base + BARRIERS + 16 * place
    }

    pub fn emptied(&self, place: u32) -> u32 {
        self.filled(place) + 8
    }

    pub fn make_barriers(&self) {
        for stage in 0..STAGES {
            ptx::barrier_init(self.filled(stage), 1);
            ptx::barrier_init(self.emptied(stage), LOADER);
        }
        for multiplier in 0..MULTIPLIERS {
            ptx::barrier_init(self.filled(STAGES + multiplier), 128);
            ptx::barrier_init(self.emptied(STAGES + multiplier), 1);
        }
        ptx::fence_shared();
    }

    /// The rows and the columns of the result of `instruction`.
    pub fn result_size(&self, instruction: &Fetched) -> (u32, u32) {
        let other_side = select(instruction.is(Form::Back), self.long, self.short);
        if comptime!(self.program.is_tall) {
            (other_side, self.short)
        } else {
            (self.short, other_side)
        }
    }

    /// The stages that a tile of `instruction` takes.
    pub fn stages_of(&self, instruction: &Fetched) -> u32 {
        select(instruction.is(Form::Gram), self.long, self.short).div_ceil(BOX)
    }

    /// Whether `instruction` has a [turned](crate::matrix::product::Turned) operand. That is the
    /// right operand, and for a tall matrix the left operand too.
    pub fn is_turned(&self, instruction: &Fetched) -> bool {
        instruction.is(comptime!(if self.program.is_tall { Form::Gram } else { Form::Back }))
    }
}

/// The address that this unit gives to load or store the 16 by 16 elements at `y` and `x` of the
/// box at `address`. Within each set of eight rows, the swizzle permutes a row's pieces of 16 bytes.
#[cube]
pub fn sixteen_at(address: u32, y: u32, x: u32) -> u32 {
    let lane = UNIT_POS % 32;
    address + (16 * y + lane % 16) * 128 + ((2 * x + lane / 16) ^ (lane % 8)) * 16
}
