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
    indices: HashMap<Arc<str>, usize>,
    rows: Vec<Row>,
    /// The row of each group, and of each tensor that has a learning rate of its own.
    rows_of_groups: Vec<usize>,
    rows_of_tensors: HashMap<usize, usize>,
}

/// A group's values among the controls.
struct Row {
    group: usize,
    offset: usize,
    /// What stands in place of the group's learning rate.
    lr: Option<f64>,
}

impl GroupList {
    pub fn index_of(&self, name: &str) -> Checked<usize> {
        check::present(format_args!("group {name:?}"), self.indices.get(name).copied())
    }

    /// Where a group's values begin among the controls.
    pub fn offset(&self, index: usize) -> usize {
        self.rows[self.rows_of_groups[index]].offset
    }

    /// The number of controls that these groups need.
    pub fn controls(&self) -> usize {
        let end = |row: &Row| row.offset + self.list[row.group].values.len();
        self.rows.last().map_or(control::COUNT, end)
    }

    /// Appends the controls from [`control::COUNT`] on. A rule's coefficients may depend on its learning rate.
    pub fn append_values(&self, values: &mut Vec<f32>) -> Checked {
        for rows in self.rows.chunk_by(|a, b| (a.group, a.lr) == (b.group, b.lr)) {
            let group = &self.list[rows[0].group];
            let own = rows[0].lr.map(|lr| group.with_lr(lr)).transpose()?;
            rows.iter().for_each(|_| values.extend(&own.as_ref().unwrap_or(group).values));
        }
        Ok(())
    }

    pub fn check_new(&self, name: &str) -> Checked {
        if self.indices.contains_key(name) {
            return Err(ErrorKind::Duplicate { name: format!("group {name:?}") });
        }
        check::at_most("the number of groups", self.list.len() as u64 + 1, MAX_GROUPS as u64)
    }

    /// Adds a group whose name has passed [`check_new`](Self::check_new).
    pub fn push(&mut self, group: Group) {
        self.rows_of_groups.push(self.rows.len());
        self.rows.push(Row { group: self.list.len(), offset: self.controls(), lr: None });
        self.indices.insert(group.name.clone(), self.list.len());
        self.list.push(group);
    }

    /// The learning rate of a tensor that has a row of its own. With `None` there, it is the group's.
    pub fn own_lr(&mut self, tensor: usize) -> Option<&mut Option<f64>> {
        self.rows_of_tensors.get(&tensor).map(|&row| &mut self.rows[row].lr)
    }

    /// Gives a tensor of `group` a row of its own, and returns where that begins among the controls.
    pub fn push_tensor(&mut self, tensor: usize, group: usize) -> usize {
        let offset = self.controls();
        self.rows_of_tensors.insert(tensor, self.rows.len());
        self.rows.push(Row { group, offset, lr: None });
        offset
    }
}
