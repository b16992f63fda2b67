//! Makes stacks of tensors that are not stacks as they lie in memory.
//!
//! A tensor is *staged* if it holds several matrices, if its sides need padding, or if NorMuon scales
//! its outputs. Its update before the iteration goes to the *stage* in f32, unscaled. The tensor's
//! matrices are *blocks* of that stage. [`gather`] scales each block to a norm of 1, and copies it to
//! the stack. After the iteration, [`scatter`] copies the blocks back, ready for the descent.
//!
//! Apart from the iteration, an element moves 44 bytes when the stack is f16.

pub mod blocks;
pub mod gather;
pub mod normuon;
pub mod scatter;
