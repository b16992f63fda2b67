//! What a program says of the matrices in a tensor.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::check;
use crate::error::{Checked, ErrorKind};

/// The most blocks in a matrix. A block for each head of Q, K and V needs a few hundred.
const MAX_BLOCKS: u64 = 4096;

/// What the axes of a tensor mean, if it has more than two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Axes {
    /// The filters of a convolution. They are one matrix, whose inputs are all axes but that of the
    /// outputs.
    Filters,
    /// A matrix on the last two axes for each index of the other axes, as experts are stored.
    Stack,
}

/// What a program has said of a tensor's matrices. Only [`Muon`](crate::Muon) reads it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MatrixLayout {
    /// With `None`, a tensor of three axes is refused, and a tensor of more axes counts as filters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub axes: Option<Axes>,
    /// The outputs of each block, if each matrix is several matrices side by side.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocks: Option<Vec<usize>>,
}

/// What was said, with a space before each part.
impl fmt::Display for MatrixLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.axes {
            Some(Axes::Filters) => f.write_str(" as filters")?,
            Some(Axes::Stack) => f.write_str(" as a stack")?,
            None => {}
        }
        self.blocks.iter().try_for_each(|blocks| write!(f, " in blocks of {blocks:?}"))
    }
}

impl MatrixLayout {
    pub(crate) fn is_stack(&self) -> bool {
        self.axes == Some(Axes::Stack)
    }

    /// This layout of a tensor with `rank` axes, in the one form that says the same.
    pub(crate) fn settled(&self, rank: usize) -> Self {
        let axes = (rank > 2).then(|| self.axes.unwrap_or(Axes::Filters));
        Self { axes, blocks: self.blocks.clone() }
    }

    pub(crate) fn check_axes(&self, tensor: &str, shape: &[usize]) -> Checked {
        let (cause, remedy) = match (self.axes, shape.len()) {
            (None, 3) => (
                "which Muon could read as a stack of matrices or as filters",
                "call the recipe's `stacks` for experts or its `filters` for a convolution, \
                 or else `Parameter::stack` or `Parameter::filters`",
            ),
            (Some(Axes::Stack), ..3) => (
                "which has too few axes for a stack of matrices",
                "if it is one matrix, do not call it a stack; if it is a stack of biases, keep it from Muon",
            ),
            _ => return Ok(()),
        };
        let cause = format!("{tensor:?} has the shape {shape:?}, {cause}");
        Err(ErrorKind::Misuse { cause, remedy: remedy.into() })
    }

    /// The outputs of each block of a matrix that has `outputs` in all.
    pub(crate) fn blocks_of(&self, tensor: &str, outputs: usize) -> Checked<Vec<usize>> {
        let Some(blocks) = &self.blocks else { return Ok(vec![outputs]) };
        let count = blocks.len() as u64;
        check::at_most(format_args!("the number of blocks of {tensor:?}"), count, MAX_BLOCKS)?;
        let total = blocks.iter().copied().fold(0, usize::saturating_add);
        if total == outputs && !blocks.contains(&0) {
            return Ok(blocks.clone());
        }
        Err(ErrorKind::Misuse {
            cause: format!("{tensor:?} has {outputs} outputs, but blocks of {blocks:?}"),
            remedy: "give numbers above 0 that add up to the outputs. If those are miscounted, check Muon's `output_axis`, and call a stack a stack".into(),
        })
    }
}
