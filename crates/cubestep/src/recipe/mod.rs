//! What a training run asks of its optimizer, as plain data. Nothing here touches a device.
//!
//! Every adapter takes a [`Recipe`], so groups, rates and averages mean the same in each framework.

mod assign;
mod data;
mod groups;
mod loss_scale;
mod methods;
mod options;
mod planned;
mod schedule;
mod selector;
mod stored;
mod tensor;

pub(crate) use data::RateSource;
pub use data::Recipe;
pub use groups::Groups;
pub use loss_scale::{DynamicScale, LossScale};
pub use options::Options;
pub(crate) use planned::only_decays;
pub use schedule::Schedule;
pub use selector::{Selector, Test};
pub use tensor::{Assignment, Layer, ModelTensor};
