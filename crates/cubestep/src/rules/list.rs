//! The list of cubestep's own rules. A rule on it is exported by this crate and by each adapter, has
//! its name in JSON, and inherits settings in groups.

/// Calls the macro `$with` on the list: each rule's settings, and the module that has them.
macro_rules! each_rule {
    ($with:ident) => {
        $with! {
            Adadelta in adaptive::adadelta,
            Adafactor in surveyed::adafactor,
            Adagrad in adaptive::adagrad,
            Adam in adam,
            AdamW in adam,
            Adamax in adam_like::adamax,
            Adan in adam_like::adan,
            Lamb in surveyed::lamb,
            Lion in momentum::lion,
            Muon in surveyed::muon,
            NAdam in adam_like::nadam,
            RAdam in adam_like::radam,
            RmsProp in adaptive::rmsprop,
            Sgd in momentum::sgd,
        }
    };
}
pub(super) use each_rule;

macro_rules! export {
    ($($rule:ident in $($module:ident)::+,)*) => {
        $(pub use crate::rules::$($module)::+::$rule;)*
    };
}

/// The settings of each rule.
pub(crate) mod all {
    each_rule!(export);
}
