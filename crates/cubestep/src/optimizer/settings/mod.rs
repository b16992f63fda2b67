//! What the host decides: the groups, and the copy of all settings on the device.

mod controls;
mod group_list;
mod loading;
mod ratios;

pub(super) use controls::Controls;
pub(super) use group_list::GroupList;
pub(super) use loading::loaded_groups;
pub(super) use ratios::{following, ratio_at};
