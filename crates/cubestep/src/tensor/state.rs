//! What a tensor's arrays are: the spec that says how each is named, sized, held and started.

use cubestep_kernels::number::blocks::Code;
use cubestep_kernels::number::format::Format;
use cubestep_kernels::step::update_tile::Formats;
use cubestep_kernels::tile::master::Master;
use cubestep_kernels::tile::state::StateFormat;
use serde::{Deserialize, Serialize};

use super::blocks;
use crate::dtype::DType;

/// The names of the arrays that are not a rule's, and of the step count beside them.
pub(crate) const WEIGHTS: &str = "weights";
pub(crate) const MASTER: &str = "master_weights";
pub(crate) const AVERAGE: &str = "average_weights";
pub(crate) const STEP: &str = "step";

/// One array of a tensor. Layouts, launches and checkpoints all find their arrays through these specs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct StateSpec {
    pub name: &'static str,
    pub role: Role,
    pub storage: Storage,
    pub extent: Extent,
    /// The value of each element before the first step.
    pub initial: f32,
}

impl StateSpec {
    /// An array with a number for each element, which starts as zeros.
    pub fn new(name: &'static str, role: Role, storage: Storage) -> Self {
        Self { name, role, storage, extent: Extent::Element, initial: 0.0 }
    }

    /// The forward pass needs the weights, and arrays for rows, columns or whole tensors are small.
    pub fn can_live_on_host(&self) -> bool {
        self.extent == Extent::Element && self.role != Role::Weights
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    /// The rule's own state, such as a moment.
    Rule,
    /// The f32 copy of 16-bit weights, or their remainders.
    Master,
    /// The exponential average of the weights, in f32.
    Average,
    /// The weights. They take room in a slab only if the optimizer owns them.
    Weights,
}

impl Role {
    /// Whether the array holds a history of past steps.
    pub fn is_state(self) -> bool {
        matches!(self, Self::Rule | Self::Average)
    }
}

/// How an array holds its numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Storage {
    F32,
    F16,
    Bf16,
    Block8(Code),
    /// The [remainders](super::remainders) of a split master, in 16 bits or in 8.
    Remainder16,
    Remainder8,
}

impl Storage {
    pub fn of(dtype: DType) -> Self {
        match dtype.format() {
            Format::F32 => Self::F32,
            Format::F16 => Self::F16,
            Format::Bf16 => Self::Bf16,
        }
    }

    pub fn of_master(master: Master) -> Option<Self> {
        match master {
            Master::None => None,
            Master::Copy => Some(Self::F32),
            Master::Split => Some(Self::Remainder16),
            Master::Split8 => Some(Self::Remainder8),
        }
    }

    /// Whether a load must write the second moments first, since they decide how a first moment is coded.
    pub fn is_coded_after_others(self) -> bool {
        self == Self::Block8(Code::Signed)
    }

    pub fn is_remainder(self) -> bool {
        matches!(self, Self::Remainder16 | Self::Remainder8)
    }

    /// The type of the buffer that holds such an array.
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F16 => DType::F16,
            Self::Bf16 | Self::Remainder16 => DType::Bf16,
            Self::Block8(_) | Self::Remainder8 => DType::U32,
        }
    }

    /// The length of the buffer that holds `len` numbers.
    pub fn buffer_len(self, len: usize) -> usize {
        match self {
            Self::Block8(_) => blocks::words(len),
            Self::Remainder8 => len.div_ceil(4),
            _ => len,
        }
    }

    pub fn bytes(self, len: usize) -> usize {
        self.buffer_len(len) * self.dtype().size()
    }
}

/// What an array has one number for. Rows and columns are those of a tensor's last two axes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Extent {
    #[default]
    Element,
    Row,
    Column,
    /// An index of the first axis, or of the last axis.
    FirstAxis,
    LastAxis,
    Tensor,
}

impl Extent {
    /// The extent that this becomes when a matrix is transposed.
    pub fn transposed(self) -> Self {
        match self {
            Self::Row => Self::Column,
            Self::Column => Self::Row,
            Self::FirstAxis => Self::LastAxis,
            Self::LastAxis => Self::FirstAxis,
            _ => self,
        }
    }

    /// The extent of an array for the outputs of a matrix, once the tensor is a stack of such matrices.
    pub fn in_stack(self) -> Self {
        match self {
            Self::FirstAxis => Self::Row,
            Self::LastAxis => Self::Column,
            _ => self,
        }
    }

    /// The length of an array for `elements` elements of a tensor. Only `Element` can cover part of a tensor.
    pub fn len(self, elements: usize, shape: Option<&[usize]>) -> usize {
        let without_axis = |from_end: usize| {
            let axis = shape.and_then(|shape| shape.iter().nth_back(from_end));
            elements.checked_div(axis.copied().unwrap_or(1)).unwrap_or(0)
        };
        match self {
            Self::Element => elements,
            Self::Row => without_axis(0),
            Self::Column => without_axis(1),
            _ if elements == 0 && self != Self::Tensor => 0,
            Self::FirstAxis => shape.and_then(<[_]>::first).map_or(1, |&len| len),
            Self::LastAxis => shape.and_then(<[_]>::last).map_or(1, |&len| len),
            Self::Tensor => 1,
        }
    }
}

/// How one tensor holds its numbers, as its kernel is compiled for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TensorFormat {
    pub weights: DType,
    pub state: StateFormat,
    pub master: Master,
    pub average: bool,
    /// Whether the arrays that [can](StateSpec::can_live_on_host) live on the host do.
    pub on_host: bool,
}

impl TensorFormat {
    pub const F32: Self = Self {
        weights: DType::F32,
        state: StateFormat::F32,
        master: Master::None,
        average: false,
        on_host: false,
    };

    /// Whether every array is f32.
    pub fn is_f32(self) -> bool {
        Self { average: false, on_host: false, ..self } == Self::F32
    }

    pub fn keeps_on_host(self, spec: &StateSpec) -> bool {
        self.on_host && spec.can_live_on_host()
    }

    pub fn with_grad(self, grad: DType) -> Formats {
        let weights = self.weights.format();
        let grad = grad.format();
        Formats {
            weights,
            grad,
            state: self.state,
            master: self.master,
            average: self.average,
            stores_state: true,
        }
    }

    /// The storage of the rule's array number `array`.
    pub fn storage_of(self, array: usize) -> Storage {
        match self.state {
            StateFormat::F32 => Storage::F32,
            StateFormat::Bf16 => Storage::Bf16,
            StateFormat::Blocks(codes) => Storage::Block8(codes[array]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_and_columns_are_those_of_the_last_two_axes() {
        let extents = [Extent::Element, Extent::Row, Extent::Column, Extent::Tensor];
        assert_eq!(extents.map(|extent| extent.len(30, Some(&[2, 5, 3]))), [30, 10, 6, 1]);
        assert_eq!(extents.map(|extent| extent.len(0, Some(&[0, 0]))), [0, 0, 0, 1]);
    }
}
