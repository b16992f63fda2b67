//! How a group's tensors hold their numbers.

use cubestep_kernels::number::blocks::Code;
use cubestep_kernels::tile::master::Master;
use cubestep_kernels::tile::state::StateFormat;
use serde::{Deserialize, Serialize};

use crate::dtype::DType;
use crate::tensor::state::TensorFormat;

/// How and where a group holds its state, and how it updates weights of 16 bits. The arithmetic is always f32.
///
/// Give it to [`Options::precision`](crate::Options::precision) for all groups, or to
/// [`Optimizer::set_precision`](crate::Optimizer::set_precision) for one.
///
/// ```
/// use cubestep::{MomentType, Precision, Rounding};
/// let precision: Precision = serde_json::from_str(r#"{"moments": "block8"}"#)?;
/// assert_eq!(precision.get_moments(), MomentType::Block8);
/// assert_eq!((precision.get_rounding(), precision.get_f32_below()), (Rounding::MasterWeights, 4096));
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Precision {
    moments: MomentType,
    f32_below: usize,
    rounding: Rounding,
    on_host: bool,
}

/// The type of a rule's state arrays. Arrays that are not f32 are rounded stochastically, so that a slow decay does
/// not stall.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MomentType {
    /// 4 bytes an element.
    F32,
    /// 2 bytes an element.
    Bf16,
    /// 1 byte an element, and 1 more for each block of 16. The rule must have [codes](crate::Rule::codes).
    Block8,
}

/// How 16-bit weights are rounded, so that an update smaller than their spacing is not lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Rounding {
    /// The optimizer updates a copy in f32, and the weights are its nearest 16-bit numbers.
    MasterWeights,
    /// There is no copy. A weight goes to either neighbour of its new value, and is right on average.
    Stochastic,
    /// The master is split: a bf16 weight is its upper half, and the optimizer keeps only the other 16 bits. The run is
    /// that of `MasterWeights` but for ties, in 2 bytes an element less. f16 weights are refused.
    ///
    /// If you write a weight, the next step starts within half a spacing of bf16 from that value.
    Split,
    /// As `Split`, with 8 more bits in place of 16. The master has 24 bits, and rounds stochastically.
    Split8,
}

impl Precision {
    /// The defaults: moments in f32 and master weights, on the device.
    pub const fn new() -> Self {
        Self {
            moments: MomentType::F32,
            f32_below: 4096,
            rounding: Rounding::MasterWeights,
            on_host: false,
        }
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

    /// Sets how weights of 16 bits are updated. It has no effect on f32 weights.
    #[must_use]
    pub const fn rounding(mut self, rounding: Rounding) -> Self {
        self.rounding = rounding;
        self
    }

    /// Keeps the state, any master and any average in the host's memory. A step moves them through a
    /// [window](crate::Options::host_window) on the device, and gives the same numbers as without this choice.
    ///
    /// On CUDA a step still does not wait. On other GPUs it does, so a browser refuses this choice. On the CPU it
    /// changes nothing.
    #[must_use]
    pub const fn on_host(mut self) -> Self {
        self.on_host = true;
        self
    }

    /// Whether the state lives in the host's memory.
    pub const fn is_on_host(&self) -> bool {
        self.on_host
    }

    /// The type of the state arrays.
    pub const fn get_moments(&self) -> MomentType {
        self.moments
    }

    /// The length below which a tensor's state stays in f32.
    pub const fn get_f32_below(&self) -> usize {
        self.f32_below
    }

    /// How weights of 16 bits are updated.
    pub const fn get_rounding(&self) -> Rounding {
        self.rounding
    }

    /// Chooses how a tensor of `total` elements is held. Every shard of the tensor gets the same answer.
    pub(super) fn format_of(
        &self,
        weights: DType,
        total: usize,
        codes: &'static [Code],
    ) -> TensorFormat {
        let state = match self.moments {
            MomentType::Bf16 if total >= self.f32_below => StateFormat::Bf16,
            MomentType::Block8 if total >= self.f32_below => StateFormat::Blocks(codes),
            _ => StateFormat::F32,
        };
        let master = match self.rounding {
            _ if weights == DType::F32 => Master::None,
            Rounding::Stochastic => Master::None,
            Rounding::MasterWeights => Master::Copy,
            Rounding::Split => Master::Split,
            Rounding::Split8 => Master::Split8,
        };
        TensorFormat { weights, state, master, average: false, on_host: self.on_host }
    }
}

impl Default for Precision {
    fn default() -> Self {
        Self::new()
    }
}
