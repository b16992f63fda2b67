//! Sums of squares, from the elements of one tile up to the total of a model.

pub mod squares;
pub mod sum;
pub mod tile_squares;
