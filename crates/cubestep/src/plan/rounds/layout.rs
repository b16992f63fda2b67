//! Which matrices a tensor holds, and the shape in which each is iterated.

use cubestep_kernels::matrix::fragments::LANES;
use cubestep_kernels::matrix::product::stride;

use super::Iteration;
use crate::error::Checked;
use crate::plan::limits::Limits;
use crate::tensor::MatrixLayout;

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
