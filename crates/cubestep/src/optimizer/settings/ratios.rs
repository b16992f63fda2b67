//! How a group's rate goes with the one rate.

use crate::error::{Checked, ErrorKind};
use crate::rules::Group;

/// The ratio that `group` has if its rate is meant to go with `one_rate`. Where both rates are 0, as
/// at the start of a warm-up, they tell nothing, and the group keeps its ratio.
pub(in crate::optimizer) fn ratio_at(group: &Group, one_rate: f64) -> Option<f64> {
    let followed = one_rate * group.lr_factor;
    if followed > 0.0 {
        Some(group.lr / followed)
    } else {
        group.lr_ratio.filter(|_| group.lr == 0.0)
    }
}

/// `group`, with the rate that goes with `one_rate`.
pub(in crate::optimizer) fn following(group: &Group, one_rate: f64) -> Checked<Group> {
    let ratio = group.lr_ratio.ok_or_else(|| ErrorKind::Misuse {
        cause: format!(
            "the rate of group {:?} has no ratio to the default group's, which was 0",
            group.name
        ),
        remedy: "start that rate above 0, or call `set_lr` for each group".into(),
    })?;
    group.with_lr(one_rate * ratio * group.lr_factor)
}
