//! Which matrices a tensor holds, and the shape in which each is iterated.

use std::fmt;

use cubestep_kernels::matrix::fragments::LANES;
use cubestep_kernels::matrix::product::stride;
use serde::{Deserialize, Serialize};

use super::Iteration;
use crate::check;
use crate::error::{Checked, ErrorKind};
use crate::plan::limits::Limits;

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

/// The shape in which some matrices are iterated, with any padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct MatrixKind {
    pub rows: usize,
    pub columns: usize,
    /// Whether the iteration runs in f16 on matrix instructions, and not in f32.
    pub halves: bool,
}

impl MatrixKind {
    /// Matrix instructions need sides that are multiples of 8. Padding may at most double the
    /// elements, so that a matrix never takes more bytes in f16 than in f32.
    fn of(rows: usize, columns: usize, may_be_halves: bool) -> Self {
        let padded = Self {
            rows: rows.next_multiple_of(LANES),
            columns: columns.next_multiple_of(LANES),
            halves: true,
        };
        if may_be_halves && padded.rows * padded.columns / 2 <= rows * columns {
            padded
        } else {
            Self { rows, columns, halves: false }
        }
    }

    pub fn short_side(&self) -> usize {
        self.rows.min(self.columns)
    }

    pub fn long_side(&self) -> usize {
        self.rows.max(self.columns)
    }

    pub fn element_bytes(&self) -> usize {
        if self.halves { 2 } else { 4 }
    }
}

/// Neighbouring blocks of one size. A matrix with no blocks is one block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BlockRun {
    pub first_output: usize,
    pub count: usize,
    /// The size of each block, with no padding.
    pub rows: usize,
    pub columns: usize,
    pub kind: MatrixKind,
}

/// The matrices of a tensor: `count` of them, one after another, each with the same blocks.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Matrices {
    pub count: usize,
    pub rows: usize,
    pub columns: usize,
    pub outputs_last: bool,
    pub runs: Vec<BlockRun>,
    /// Whether the tensor passes through the stage. If not, it is one matrix with no padding.
    pub is_staged: bool,
}

impl MatrixLayout {
    pub(crate) fn is_stack(&self) -> bool {
        self.axes == Some(Axes::Stack)
    }

    /// This layout, if it makes several matrices of a tensor.
    pub(crate) fn if_several(&self) -> Option<Self> {
        let axes = self.axes.filter(|_| self.is_stack());
        (axes.is_some() || self.blocks.is_some())
            .then(|| Self { axes, blocks: self.blocks.clone() })
    }

    fn check_axes(&self, tensor: &str, shape: &[usize]) -> Checked {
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
    fn blocks_of(&self, tensor: &str, outputs: usize) -> Checked<Vec<usize>> {
        let Some(blocks) = &self.blocks else { return Ok(vec![outputs]) };
        let count = blocks.len() as u64;
        check::at_most(format_args!("the number of blocks of {tensor:?}"), count, MAX_BLOCKS)?;
        let total = blocks.iter().copied().fold(0, usize::saturating_add);
        if total == outputs && !blocks.contains(&0) {
            return Ok(blocks.clone());
        }
        Err(ErrorKind::Misuse {
            cause: format!("{tensor:?} has {outputs} outputs, but blocks of {blocks:?}"),
            remedy: "give each block's number of outputs, which is above 0".into(),
        })
    }
}

impl Matrices {
    /// The matrices of `tensor`, whose `shape` has two or more axes.
    pub fn of(
        tensor: &str,
        shape: &[usize],
        layout: &MatrixLayout,
        iteration: &Iteration,
        limits: &Limits,
    ) -> Checked<Self> {
        layout.check_axes(tensor, shape)?;
        let outputs_last = iteration.outputs_last;
        let (leading, own) = shape.split_at(if layout.is_stack() { shape.len() - 2 } else { 0 });
        let (rows, columns) = own.split_at(if outputs_last { own.len() - 1 } else { 1 });
        let [count, rows, columns] = [leading, rows, columns]
            .map(|axes| axes.iter().copied().fold(1, usize::saturating_mul));
        let blocks = layout.blocks_of(tensor, if outputs_last { columns } else { rows })?;

        let may_be_halves =
            iteration.matrix_instructions && !iteration.diverges_in_f16 && limits.has_matrix_cores;
        let mut runs = Vec::new();
        let mut first_output = 0;
        for alike in blocks.chunk_by(PartialEq::eq).filter(|_| !shape.contains(&0)) {
            let (rows, columns) = if outputs_last { (rows, alike[0]) } else { (alike[0], columns) };
            let kind = MatrixKind::of(rows, columns, may_be_halves);
            runs.push(BlockRun { first_output, count: alike.len(), rows, columns, kind });
            first_output += alike.len() * alike[0];
        }
        let lies_as_iterated =
            |run: &BlockRun| (run.kind.rows, run.kind.columns) == (rows, columns);
        let is_one_matrix = count == 1 && blocks.len() == 1;
        let is_staged = iteration.normuon || !is_one_matrix || !runs.iter().all(lies_as_iterated);
        Ok(Self { count, rows, columns, outputs_last, runs, is_staged })
    }

    /// The elements from one tensor to the next in the buffer that their update is written to, if
    /// `count` of each tensor's matrices are there.
    pub fn tensor_stride(&self, count: usize) -> usize {
        stride(count * self.rows, self.columns)
    }
}
