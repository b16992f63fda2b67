//! Which parameter each part's state belongs to. State is kept by path, and Burn's own follows the `ParamId`.

use burn::module::ParamId;
use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Default)]
pub(crate) struct Owners {
    /// By part: the parameter that was last stepped there.
    present: FxHashMap<usize, ParamId>,
    /// The parameters whose state was given up when another took their path.
    replaced: FxHashSet<(usize, ParamId)>,
}

/// What a part's state is to a parameter at its path.
#[derive(PartialEq)]
pub(crate) enum Claim {
    /// The state is the parameter's own, or is no one's yet.
    Own,
    /// The state is that of a parameter which this one replaces.
    Replaces,
    /// The parameter was replaced, and its state is gone.
    Lost,
}

impl Owners {
    pub fn claim(&self, part: usize, id: ParamId) -> Claim {
        match self.present.get(&part) {
            Some(&owner) if owner != id && self.replaced.contains(&(part, id)) => Claim::Lost,
            Some(&owner) if owner != id => Claim::Replaces,
            _ => Claim::Own,
        }
    }

    pub fn assign(&mut self, part: usize, id: ParamId) {
        let old = self.present.insert(part, id).filter(|&old| old != id);
        self.replaced.extend(old.map(|old| (part, old)));
    }
}
