//! Rules that keep a first moment, as Adam does, and scale it in some other way.

mod adamax;
mod adan;
mod nadam;
mod radam;

pub use adamax::Adamax;
pub use adan::Adan;
pub use nadam::NAdam;
pub use radam::RAdam;
