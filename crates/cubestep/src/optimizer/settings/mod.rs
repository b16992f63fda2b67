//! What the host decides: the options, the groups, and their copy on the device.

mod controls;
mod group_list;
mod loss_scale;
mod options;

pub(super) use controls::Controls;
pub(super) use group_list::GroupList;
pub use loss_scale::{DynamicScale, LossScale};
pub use options::Options;
