//! How a group's tensors hold their numbers.

use cubestep_kernels::format::Format;
use cubestep_kernels::state::Storage;
use cubestep_kernels::tile::Formats;

use crate::{Code, DType};

/// How a group holds its state, and how it updates weights of 16 bits. The arithmetic is always f32.
///
/// Give it to [`Options::precision`](crate::Options::precision) for all groups, or to
/// [`Optimizer::set_precision`](crate::Optimizer::set_precision) for one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Precision {
    pub(super) moments: MomentType,
    f32_below: usize,
    rounding: Rounding,
}

/// The type of a rule's state arrays. Those that are not f32 are rounded stochastically, so that a slow
/// decay does not stall.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MomentType {
    /// 4 bytes an element.
    F32,
    /// 2 bytes an element.
    Bf16,
    /// 1 byte an element, and 1 more for each block of 16. The rule must have [codes](crate::Rule::codes),
    /// as all of cubestep's do but with `amsgrad`.
    Block8,
}

/// What keeps an update that is smaller than the spacing of 16-bit weights from vanishing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rounding {
    /// The optimizer updates a copy in f32, and the weights are its nearest 16-bit numbers.
    MasterWeights,
    /// There is no copy. A weight goes to either neighbour of its new value, and is right on average.
    Stochastic,
}

impl Precision {
    /// The defaults: moments in f32, and master weights.
    pub const fn new() -> Self {
        Self { moments: MomentType::F32, f32_below: 4096, rounding: Rounding::MasterWeights }
    }

    /// Sets the type of the state arrays.
    #[must_use]
    pub const fn moments(mut self, moments: MomentType) -> Self {
        self.moments = moments;
        self
    }

    /// Keeps the state of a tensor with fewer than `len` elements in f32. The default is 4,096.
    #[must_use]
    pub const fn f32_below(mut self, len: usize) -> Self {
        self.f32_below = len;
        self
    }

    /// Sets how weights of 16 bits are updated. It has no effect on those in f32.
    #[must_use]
    pub const fn rounding(mut self, rounding: Rounding) -> Self {
        self.rounding = rounding;
        self
    }

    /// The encoding of a tensor of `total` elements, of which these may be a shard.
    pub(super) fn encoding(
        &self,
        weights: DType,
        total: usize,
        codes: &'static [Code],
    ) -> Encoding {
        let state = match self.moments {
            MomentType::Bf16 if total >= self.f32_below => Storage::Bf16,
            MomentType::Block8 if total >= self.f32_below => Storage::Blocks(codes),
            _ => Storage::F32,
        };
        let master = weights != DType::F32 && self.rounding == Rounding::MasterWeights;
        Encoding { weights, state, master }
    }
}

impl Default for Precision {
    fn default() -> Self {
        Self::new()
    }
}

/// How one tensor holds its numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Encoding {
    pub weights: DType,
    pub state: Storage,
    pub master: bool,
}

impl Encoding {
    pub const F32: Self = Self { weights: DType::F32, state: Storage::F32, master: false };

    pub fn formats(self, grad: Format) -> Formats {
        Formats { weights: self.weights.format(), grad, state: self.state, master: self.master }
    }
}
