//! An optimizer's groups, by name.

use std::collections::HashMap;
use std::sync::Arc;

use cubestep_kernels::step::layout::control;

use crate::check;
use crate::error::{Checked, ErrorKind};
use crate::rules::Group;

/// The most groups in an optimizer.
const MAX_GROUPS: usize = 1 << 12;

#[derive(Default)]
pub(in crate::optimizer) struct GroupList {
    /// A group may be replaced by one with the same name and the same number of values.
    pub list: Vec<Group>,
    /// Where each group's values begin among the controls.
    offsets: Vec<usize>,
    indices: HashMap<Arc<str>, usize>,
}

impl GroupList {
    pub fn index_of(&self, name: &str) -> Checked<usize> {
        check::present(format_args!("group {name:?}"), self.indices.get(name).copied())
    }

    pub fn offset(&self, index: usize) -> usize {
        self.offsets[index]
    }

    /// The number of controls that these groups need.
    pub fn controls(&self) -> usize {
        let last = self.offsets.last().zip(self.list.last());
        last.map_or(control::COUNT, |(offset, group)| offset + group.values.len())
    }

    pub fn check_new(&self, name: &str) -> Checked {
        if self.indices.contains_key(name) {
            return Err(ErrorKind::Duplicate { name: format!("group {name:?}") });
        }
        check::at_most("the number of groups", self.list.len() as u64 + 1, MAX_GROUPS as u64)
    }

    /// Adds a group whose name has passed [`check_new`](Self::check_new).
    pub fn push(&mut self, group: Group) {
        self.offsets.push(self.controls());
        self.indices.insert(group.name.clone(), self.list.len());
        self.list.push(group);
    }
}
