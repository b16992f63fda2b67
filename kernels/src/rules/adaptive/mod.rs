//! Rules that divide the gradient itself by the root of its past squares.

pub mod adadelta;
pub mod adagrad;
pub mod rmsprop;
