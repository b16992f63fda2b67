//! What the caller says about some columns of the scene.

use std::sync::Arc;

use super::MAX_COLUMNS;
use super::layout::{AttributeSpec, Layout};
use super::storage::{HeldAttribute, SplatArray};
use crate::check;
use crate::dtype::DType;
use crate::error::Checked;
use crate::runtime::{Buffer, Device, operand};

/// Columns that share a buffer: a whole packed scene, or its positions, scales or colours.
#[derive(Clone, Debug)]
pub struct Attribute<'a> {
    name: Arc<str>,
    columns: usize,
    layout: Layout,
    weights: Weights<'a>,
    moments: Option<Buffer>,
}

#[derive(Clone, Debug)]
enum Weights<'a> {
    Owned(&'a [f32]),
    Adopted(Buffer),
}

impl<'a> Attribute<'a> {
    /// Weights that the optimizer holds, and saves in its checkpoints. `values` has no padding.
    pub fn owned(name: &str, columns: usize, layout: Layout, values: &'a [f32]) -> Self {
        Self { name: name.into(), columns, layout, weights: Weights::Owned(values), moments: None }
    }

    /// Weights that stay the caller's, and are updated in place. Checkpoints leave them out.
    pub fn adopted(name: &str, columns: usize, layout: Layout, weights: &Buffer) -> Self {
        Self {
            name: name.into(),
            columns,
            layout,
            weights: Weights::Adopted(weights.clone()),
            moments: None,
        }
    }

    /// Keeps the moments in the caller's buffer, and starts from its contents: an `[m, v]` pair for each weight, in
    /// the weights' order, with no padding. Without this call, the optimizer allocates the moments, and they start
    /// at zero.
    #[must_use]
    pub fn moments(mut self, pairs: &Buffer) -> Self {
        self.moments = Some(pairs.clone());
        self
    }

    pub(super) fn check(
        &self,
        device: &Device,
        rows: usize,
        first_column: usize,
    ) -> Checked<AttributeSpec> {
        let name = &self.name;
        check::name("an attribute's name", name)?;
        let (count, end) = (self.columns, first_column.saturating_add(self.columns));
        check::setting(
            format_args!("the number of columns of {name:?}"),
            count as f64,
            count > 0,
            "at least 1",
        )?;
        check::at_most("the number of columns", end as u64, MAX_COLUMNS as u64)?;
        let spec = AttributeSpec {
            name: name.clone(),
            columns: first_column..end,
            layout: self.layout,
            owned: matches!(self.weights, Weights::Owned(_)),
        };
        let (pitch, label) = (spec.pitch(), format_args!("the pitch of {name:?}"));
        check::setting(
            label,
            pitch as f64,
            pitch >= count,
            &format!("at least its {count} columns"),
        )?;
        check::at_most(label, pitch as u64, 2 * MAX_COLUMNS as u64)?;

        let label = format_args!("{name:?}");
        match &self.weights {
            Weights::Owned(values) => {
                check::length(
                    label,
                    values.len(),
                    format_args!("a table of {rows} rows of {count}"),
                    rows * count,
                )?;
            }
            Weights::Adopted(weights) => {
                operand::typed(label, weights, device, DType::F32)?;
                spec.check_len(label, weights.len(), rows)?;
            }
        }
        if let Some(pairs) = &self.moments {
            let label = format_args!("the buffer of the moments of {name:?}");
            operand::typed(label, pairs, device, DType::F32)?;
            check::length(label, pairs.len(), "a pair for each weight", 2 * rows * count)?;
        }
        Ok(spec)
    }

    pub(super) fn store(
        &self,
        device: &Device,
        spec: AttributeSpec,
        rows: usize,
    ) -> Checked<HeldAttribute> {
        let adopted = match &self.weights {
            Weights::Adopted(weights) => Some(weights),
            Weights::Owned(_) => None,
        };
        let stored = HeldAttribute::new(device, spec, rows, adopted, self.moments.as_ref())?;
        if let Weights::Owned(values) = self.weights {
            stored.write_all(SplatArray::Weights, rows, values)?;
        }
        Ok(stored)
    }
}
