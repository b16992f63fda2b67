//! What the caller says about some columns of the scene.

use std::sync::Arc;

use super::layout::{AttributeSpec, Layout, MAX_COLUMNS};
use super::storage::{HeldAttribute, SplatArray};
use crate::check;
use crate::dtype::DType;
use crate::error::Checked;
use crate::runtime::{Buffer, Device, operand};
use crate::tensor::Holder;

/// Columns that share a buffer: a whole packed scene, or its positions, scales or colours.
#[derive(Clone, Debug)]
pub struct Attribute<'a> {
    name: Arc<str>,
    columns: usize,
    layout: Layout,
    weights: Weights<'a>,
    moments: Option<Buffer>,
    has_row_moment: bool,
}

#[derive(Clone, Debug)]
enum Weights<'a> {
    Owned(&'a [f32]),
    Adopted(Buffer),
    Lent,
}

impl<'a> Attribute<'a> {
    fn new(name: &str, columns: usize, layout: Layout, weights: Weights<'a>) -> Self {
        Self { name: name.into(), columns, layout, weights, moments: None, has_row_moment: false }
    }

    /// Weights that the optimizer holds, and saves in its checkpoints. `values` has no padding.
    pub fn owned(name: &str, columns: usize, layout: Layout, values: &'a [f32]) -> Self {
        Self::new(name, columns, layout, Weights::Owned(values))
    }

    /// Weights that stay the caller's, and are updated in place. A densification moves them to
    /// buffers of the optimizer's own. Checkpoints hold them, since moments fit only their own
    /// order of rows.
    pub fn adopted(name: &str, columns: usize, layout: Layout, weights: &Buffer) -> Self {
        Self::new(name, columns, layout, Weights::Adopted(weights.clone()))
    }

    /// Row-major weights that the caller passes to each [`step_lent`](crate::PackedAdam::step_lent), so they may be in a
    /// new buffer each time. The optimizer holds, densifies and saves only their moments. A scene's attributes are
    /// all lent, or none is.
    pub fn lent(name: &str, columns: usize) -> Self {
        Self::new(name, columns, Layout::RowMajor, Weights::Lent)
    }

    /// Keeps the moments in the caller's buffer, and starts from its contents: an `[m, v]` pair for each weight, in
    /// the weights' order, with no padding. Without this call, the optimizer allocates the moments, and they start
    /// at zero.
    #[must_use]
    pub fn moments(mut self, pairs: &Buffer) -> Self {
        self.moments = Some(pairs.clone());
        self
    }

    /// Keeps one second moment for each row, which follows the mean of the row's squared gradients. For the 45
    /// columns of spherical harmonics, that saves nearly half of the state.
    ///
    /// The buffer of the moments is then a table with one more column than the weights: the first moments, and then
    /// the second.
    #[must_use]
    pub fn second_moment_per_row(mut self) -> Self {
        self.has_row_moment = true;
        self
    }

    pub(in crate::packed) fn check(
        &self,
        device: &Device,
        rows: usize,
        first_column: usize,
    ) -> Checked<AttributeSpec> {
        let name = &self.name;
        check::name("an attribute's name", name)?;
        let count = self.columns;
        let end = first_column.saturating_add(self.columns);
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
            holder: match self.weights {
                Weights::Owned(_) => Holder::Owned,
                Weights::Adopted(_) => Holder::Adopted,
                Weights::Lent => Holder::Lent,
            },
            has_row_moment: self.has_row_moment,
            is_moved: false,
            missed_steps: 0,
        };
        let (pitch, label) = (spec.pitch(), format_args!("the pitch of {name:?}"));
        check::setting(
            label,
            pitch as f64,
            pitch >= count,
            &format!("at least its {count} columns"),
        )?;
        check::at_most(label, pitch as u64, 2 * MAX_COLUMNS as u64)?;
        spec.check_rows(rows)?;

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
            Weights::Lent => {}
        }
        if let Some(pairs) = &self.moments {
            let label = format_args!("the buffer of the moments of {name:?}");
            operand::typed(label, pairs, device, DType::F32)?;
            let wanted = match self.has_row_moment {
                true => "a number for each weight and each row",
                false => "a pair for each weight",
            };
            check::length(label, pairs.len(), wanted, rows * spec.moments_in_row())?;
        }
        Ok(spec)
    }

    pub(in crate::packed) fn store(
        &self,
        device: &Device,
        spec: AttributeSpec,
        rows: usize,
    ) -> Checked<HeldAttribute> {
        let adopted = match &self.weights {
            Weights::Adopted(weights) => Some(weights),
            Weights::Owned(_) | Weights::Lent => None,
        };
        let stored = HeldAttribute::new(device, spec, rows, adopted, self.moments.as_ref())?;
        if let Weights::Owned(values) = self.weights {
            stored.write_all(SplatArray::Weights, rows, values)?;
        }
        Ok(stored)
    }
}
