//! Where blocks lie in the stage and in the stack.

use cubecl::prelude::*;

use crate::matrix::product::{Owners, stride};
use crate::tile::table::{field, word};

/// Blocks of one size. Each tensor of the stage holds some *matrices*, one after another, and each
/// matrix has the same neighbouring blocks.
#[derive(CubeType, CubeLaunch)]
pub struct Blocks {
    /// The blocks in all.
    pub count: usize,
    pub rows: usize,
    pub columns: usize,
    /// The size of a block in the stack.
    pub padded_rows: usize,
    pub padded_columns: usize,
    /// Not 0 if a matrix has a column, and not a row, for each output.
    pub outputs_last: u32,
    /// The first block's first output, and the blocks in each matrix.
    pub first_output: usize,
    pub in_matrix: usize,
    /// The size of a whole matrix.
    pub matrix_rows: usize,
    pub matrix_columns: usize,
    /// The matrices of each tensor that come before those in the stage.
    pub matrices_before: usize,
    /// Which of a tensor's matrices in the stage has its first block.
    pub first_matrix: usize,
    /// The elements from one tensor of the stage to the next.
    pub tensor_stride: usize,
    pub owners: Owners,
}

#[cube]
impl Blocks {
    pub fn outputs(&self) -> usize {
        select(self.outputs_last != 0, self.columns, self.rows)
    }

    pub fn inputs(&self) -> usize {
        select(self.outputs_last != 0, self.rows, self.columns)
    }

    /// The number of the matrix of `block` among its tensor's matrices in the stage.
    fn matrix_of(&self, block: usize) -> usize {
        self.first_matrix + block % self.owners.matrices_each / self.in_matrix
    }

    /// The first output of `block`, counted within its matrix.
    fn first_output_of(&self, block: usize) -> usize {
        self.first_output + block % self.in_matrix * self.outputs()
    }

    /// The index in the stage of the first element of `block`. Its rows lie `matrix_columns` apart.
    pub fn in_stage(&self, block: usize) -> usize {
        block / self.owners.matrices_each * self.tensor_stride
            + self.matrix_of(block) * self.matrix_rows * self.matrix_columns
            + self.first_output_of(block) * select(self.outputs_last != 0, 1, self.matrix_columns)
    }

    /// The same in the stack, where its rows lie `padded_columns` apart.
    pub fn in_stack(&self, block: usize) -> usize {
        block * stride(self.padded_rows, self.padded_columns)
    }

    /// The index of the first output of `block` in the state array that has a number for each output.
    pub fn in_state(&self, words: &[u32], block: usize) -> usize {
        let outputs = select(self.outputs_last != 0, self.matrix_columns, self.matrix_rows);
        word(words, self.owners.record(block) + field::ROW_ORIGIN)
            + (self.matrices_before + self.matrix_of(block)) * outputs
            + self.first_output_of(block)
    }
}
