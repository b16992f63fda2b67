//! Rules that divide the gradient itself by the root of its past squares.

pub(super) mod adadelta;
pub(super) mod adagrad;
pub(super) mod rmsprop;
