//! Rules that divide the gradient itself by the root of its past squares.

mod adadelta;
mod adagrad;
mod rmsprop;

pub use adadelta::Adadelta;
pub use adagrad::Adagrad;
pub use rmsprop::RmsProp;
