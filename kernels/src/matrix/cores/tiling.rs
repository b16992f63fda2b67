//! The sizes of a tile, of its stages and of each plane's share.

use half::f16;

use crate::matrix::fragments::{FRAGMENT, LANES, PLANE};

/// How a cube shares out its tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// The rows and the columns of a tile.
    pub size: usize,
    /// The planes along each side.
    pub down: usize,
    pub across: usize,
    /// The terms in a stage.
    pub depth: usize,
    /// The stages of shared memory that each operand has.
    pub stages: usize,
    /// The elements in a vector of an operand: 8, or 4 where the device has no longer vectors.
    pub lanes: usize,
    /// Whether a sum is begun anew after [`TERMS_IN_A_SUM`](crate::matrix::product::TERMS_IN_A_SUM).
    pub is_long: bool,
}

impl Tiling {
    pub fn units(self) -> usize {
        self.down * self.across * PLANE
    }

    /// The rows and the columns of a plane's fragments.
    pub fn high(self) -> usize {
        self.size / FRAGMENT / self.down
    }

    pub fn wide(self) -> usize {
        self.size / FRAGMENT / self.across
    }

    /// The vectors of an operand's stage that each unit loads.
    pub fn loads(self) -> usize {
        self.size * self.depth / self.lanes / self.units()
    }

    /// The vectors in each row of an operand's stage.
    pub fn vectors(self, is_turned: bool) -> usize {
        (if is_turned { self.size } else { self.depth }) / self.lanes
    }

    /// The vectors from one such row to the next. 16 more bytes spread a column over the banks.
    pub fn pitch(self, is_turned: bool) -> usize {
        self.vectors(is_turned) + LANES / self.lanes
    }

    pub fn stage_len(self, is_turned: bool) -> usize {
        (if is_turned { self.depth } else { self.size }) * self.pitch(is_turned)
    }

    /// The shared memory of a cube, however the operands are stored.
    pub fn shared_bytes(self) -> usize {
        let stage = self.stage_len(true).max(self.stage_len(false)) * self.lanes * size_of::<f16>();
        2 * self.stages * stage + self.down * self.across * FRAGMENT * FRAGMENT * size_of::<f32>()
    }
}
