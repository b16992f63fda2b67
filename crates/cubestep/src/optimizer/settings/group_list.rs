//! An optimizer's groups, by name, and the rows of settings that the device gets for them.

use std::collections::HashMap;
use std::sync::Arc;

use cubestep_kernels::step::layout::control;

use crate::check;
use crate::error::{Checked, ErrorKind};
use crate::rules::{Average, DEFAULT_GROUP, Group, Variant};

/// The most groups in an optimizer.
const MAX_GROUPS: usize = 1 << 12;

#[derive(Default)]
pub(in crate::optimizer) struct GroupList {
    /// The default group is the first. A group may be replaced by one with the same name and the
    /// same number of values.
    pub list: Vec<Group>,
    indices: HashMap<Arc<str>, usize>,
    /// For each group, the groups that a call for it changes: itself and its variants.
    members: Vec<Vec<usize>>,
    pub rows: Vec<Row>,
    /// The rows that tensors share. Each group has one, with no choice of a tensor's own.
    shared_rows: HashMap<RowKey, usize>,
    /// The row of each tensor.
    pub rows_of_tensors: Vec<usize>,
}

/// A group's values among the controls, as some of its tensors have them.
#[derive(Clone, Copy)]
pub(in crate::optimizer) struct Row {
    pub group: usize,
    pub offset: usize,
    /// Whether the row belongs to a single tensor.
    pub is_private: bool,
    /// What stands in place of the group's learning rate. Only a private row has that.
    pub own_lr: Option<f64>,
    pub lr_factor: f64,
    /// What stands in place of the group's average.
    pub average: Option<Average>,
}

/// A shared row's group, and the bits of its factor and its average.
type RowKey = (usize, u64, Option<(u64, bool, u32)>);

/// How many groups and rows a list had, so that a call which fails can take back its own.
#[derive(Clone, Copy)]
pub(in crate::optimizer) struct Mark {
    groups: usize,
    rows: usize,
}

impl GroupList {
    pub fn index_of(&self, name: &str) -> Checked<usize> {
        check::present(format_args!("group {name:?}"), self.indices.get(name).copied())
    }

    /// The group `name` and its variants.
    pub fn members_of(&self, name: &str) -> Checked<Vec<usize>> {
        Ok(self.members[self.index_of(name)?].clone())
    }

    /// The number of controls that these groups need.
    pub fn controls(&self) -> usize {
        let end = |row: &Row| row.offset + self.list[row.group].values.len();
        self.rows.last().map_or(control::COUNT, end)
    }

    pub fn row_of(&self, tensor: usize) -> &Row {
        &self.rows[self.rows_of_tensors[tensor]]
    }

    /// The rate that the tensors of `row` are stepped with.
    pub fn lr_of(&self, row: &Row) -> f64 {
        row.own_lr.unwrap_or(self.list[row.group].lr) * row.lr_factor
    }

    pub fn average_of(&self, row: &Row) -> Option<Average> {
        row.average.or(self.list[row.group].average)
    }

    /// Appends the controls from [`control::COUNT`] on. A rule's coefficients may depend on its learning rate.
    pub fn append_values(&self, values: &mut Vec<f32>) -> Checked {
        let are_alike = |a: &Row, b: &Row| {
            (a.group, self.lr_of(a), a.average) == (b.group, self.lr_of(b), b.average)
        };
        for rows in self.rows.chunk_by(are_alike) {
            let group = &self.list[rows[0].group];
            let lr = self.lr_of(&rows[0]);
            let mut own =
                if lr == group.lr { group.values.clone() } else { group.with_lr(lr)?.values };
            if let Some(average) = rows[0].average {
                average.write_to(&mut own);
            }
            for _ in rows {
                values.extend(&own);
            }
        }
        Ok(())
    }

    /// Adds a group, and returns its index.
    pub fn push(&mut self, group: Group) -> Checked<usize> {
        if self.indices.contains_key(&group.name) {
            return Err(ErrorKind::Duplicate { name: format!("group {:?}", group.name) });
        }
        let index = self.list.len();
        check::at_most("the number of groups", index as u64 + 1, MAX_GROUPS as u64)?;
        if let Some(family) = &group.variant.family {
            let root = self.index_of(family)?;
            self.members[root].push(index);
        }
        self.members.push(vec![index]);
        self.indices.insert(group.name.clone(), index);
        self.list.push(group);
        self.shared_row(index, 1.0, None);
        Ok(index)
    }

    /// The variant of group number `base` that has the weight decay `decay`. It is made if need be.
    pub fn with_decay(&mut self, base: usize, decay: f64) -> Checked<usize> {
        let group = &self.list[base];
        let wanted = Some((group.name.clone(), decay));
        let members = &self.members[self.index_of(group.family())?];
        if let Some(&found) = members.iter().find(|&&own| self.list[own].variant.decay == wanted) {
            return Ok(found);
        }
        let short = if decay == 0.0 { "no decay".into() } else { format!("decay {decay}") };
        let is_clear = *group.name == *DEFAULT_GROUP && !self.indices.contains_key(&*short);
        let name = if is_clear { short } else { format!("{}, {short}", group.name) };
        let family = Some(group.family().into());
        let variant = Variant { family, decay: wanted, output_axis: group.variant.output_axis };
        self.push(group.variant_named(&name, variant)?)
    }

    /// The row for the tensors of `group` that have this factor and this average of their own.
    pub fn shared_row(&mut self, group: usize, lr_factor: f64, average: Option<Average>) -> usize {
        let of_average = average.map(|own| (own.decay.to_bits(), own.warm_up, own.start));
        let key = (group, lr_factor.to_bits(), of_average);
        if let Some(&row) = self.shared_rows.get(&key) {
            return row;
        }
        let offset = self.controls();
        self.rows.push(Row { group, offset, is_private: false, own_lr: None, lr_factor, average });
        self.shared_rows.insert(key, self.rows.len() - 1);
        self.rows.len() - 1
    }

    /// Gives a tensor a private copy of its row, and returns where that begins among the controls.
    pub fn separate(&mut self, tensor: usize) -> usize {
        let row = Row { offset: self.controls(), is_private: true, ..*self.row_of(tensor) };
        self.rows_of_tensors[tensor] = self.rows.len();
        self.rows.push(row);
        row.offset
    }

    pub fn mark(&self) -> Mark {
        Mark { groups: self.list.len(), rows: self.rows.len() }
    }

    /// Takes back the groups and the shared rows that were made since `mark`.
    pub fn truncate(&mut self, mark: Mark) {
        self.list.truncate(mark.groups);
        self.members.truncate(mark.groups);
        for members in &mut self.members {
            members.retain(|&group| group < mark.groups);
        }
        self.indices.retain(|_, group| *group < mark.groups);
        self.rows.truncate(mark.rows);
        self.shared_rows.retain(|_, row| *row < mark.rows);
    }
}
