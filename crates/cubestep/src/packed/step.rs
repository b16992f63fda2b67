//! The step, and its checks.

use super::PackedAdam;
use super::held::storage::HeldAttribute;
use super::held::strided::Strided;
use super::launches::{Common, Region};
use super::mask::Mask;
use super::settings::Column;
use crate::check;
use crate::dtype::DType;
use crate::error::{Checked, ErrorKind, Result, named};
use crate::runtime::{Buffer, DisjointRanges, launch, operand};
use crate::tensor::Holder;

impl PackedAdam {
    /// Takes a step on the device's stream, without waiting for it.
    ///
    /// `grads` has a buffer for each of the [`parts`](Self::parts), laid out as its weights are.
    /// `visible` has a u32 or an f32 for each row. A row whose value is zero keeps its bits, and is not read.
    ///
    /// A step is refused while the device's client is capturing a graph. Capture the passes that
    /// make the gradients, and step after each replay.
    pub fn step<'a>(
        &mut self,
        grads: impl IntoIterator<Item = &'a Buffer>,
        visible: Option<&Buffer>,
    ) -> Result<()> {
        self.step_some(grads.into_iter().map(Some), visible)
    }

    /// A [`step`](Self::step) in which an attribute may have no gradient. As in PyTorch, such an attribute is
    /// untouched, and its bias corrections do not count the step.
    pub fn step_some<'a>(
        &mut self,
        grads: impl IntoIterator<Item = Option<&'a Buffer>>,
        visible: Option<&Buffer>,
    ) -> Result<()> {
        named("packed_adam", || {
            let grads =
                operand::one_for_each_part("the list of gradients", grads, self.parts().count())?;
            self.check_lending(false)?;
            self.advance(&grads, &[], visible)
        })
    }

    /// A [`step_some`](Self::step_some) on [lent](super::Attribute::lent) weights, which it updates in place. `pairs`
    /// has `(weights, gradient)`, or `None`, for each attribute.
    pub fn step_lent<'a>(
        &mut self,
        pairs: impl IntoIterator<Item = Option<(&'a Buffer, &'a Buffer)>>,
        visible: Option<&Buffer>,
    ) -> Result<()> {
        named("packed_adam", || {
            self.check_lending(true)?;
            let pairs =
                operand::one_for_each_part("the list of pairs", pairs, self.attributes.len())?;
            let (weights, grads): (Vec<_>, Vec<_>) = pairs.into_iter().map(Option::unzip).unzip();
            self.advance(&grads, &weights, visible)
        })
    }

    fn check_lending(&self, lends: bool) -> Checked {
        let misfit = self
            .attributes
            .iter()
            .find(|attribute| (attribute.spec.holder == Holder::Lent) != lends);
        let (call, kind) =
            if lends { ("`step_lent`", "is not") } else { ("a step with no weights", "is") };
        misfit.map_or(Ok(()), |HeldAttribute { spec, .. }| {
            let second = format!("attribute {:?}, which {kind} lent", spec.name);
            Err(ErrorKind::Combination { first: call.into(), second })
        })
    }

    /// `grads` has an item for each part. `lent` has the weights of each attribute with a gradient, if they are lent.
    pub(super) fn advance(
        &mut self,
        grads: &[Option<&Buffer>],
        lent: &[Option<&Buffer>],
        visible: Option<&Buffer>,
    ) -> Checked {
        let step = self.steps.saturating_add(1);
        let mut rest = grads;
        let of_attributes =
            self.attributes.iter().map(|attribute| rest.split_off(..attribute.parts.len()));
        let grads: Vec<_> = of_attributes.flatten().collect();
        self.check_step(&grads, lent, visible)?;
        self.check_no_unfinished_load()?;
        self.check_not_capturing(
            "a step",
            "every replay would repeat this step's count and rates",
        )?;
        if !self.table_is_current {
            self.table
                .copy_from(&self.columns.iter().flat_map(Column::values).collect::<Vec<_>>())?;
            self.table_is_current = true;
        }

        let mut regions = Vec::new();
        for (index, (attribute, grads)) in self.attributes.iter().zip(&grads).enumerate() {
            let spec = &attribute.spec;
            let lent = lent.get(index).copied().flatten();
            for rows in attribute.row_ranges.iter().filter(|range| !range.rows.is_empty()) {
                let Some(grad) = grads[rows.part] else { continue };
                let buffer = lent.unwrap_or(&rows.weights.buffer).clone();
                let numbers =
                    self.shared.for_step(step.saturating_sub(spec.missed_steps).max(1))?;
                let weights = Strided { buffer, ..rows.weights.clone() };
                regions.push(Region { spec, rows, weights, grad, numbers });
            }
        }
        let common = Common { table: &self.table, visible: Mask(visible) };
        launch::run(&self.device, &common.launches(&mut regions))?;
        for (attribute, grads) in self.attributes.iter_mut().zip(grads) {
            attribute.spec.missed_steps += u32::from(grads[0].is_none() && step > self.steps);
        }
        self.steps = step;
        Ok(())
    }

    fn check_step(
        &self,
        grads: &[&[Option<&Buffer>]],
        lent: &[Option<&Buffer>],
        visible: Option<&Buffer>,
    ) -> Checked {
        let mut written = DisjointRanges::default();
        for (HeldAttribute { spec, .. }, weights) in self.attributes.iter().zip(lent) {
            let (Some(weights), name) = (weights, format!("{:?}", spec.name)) else { continue };
            operand::typed(&name, weights, &self.device, DType::F32)?;
            spec.check_len(&name, weights.len(), self.rows)?;
            self.written.avoid(&name, weights)?;
            written.claim(name, weights)?;
        }
        for (attribute, grads) in self.attributes.iter().zip(grads) {
            for (part, grad) in
                attribute.parts.iter().zip(*grads).filter(|_| grads.iter().any(Option::is_some))
            {
                let name = format_args!("the gradient of {:?}", part.name());
                let grad = check::present(format_args!("a part of {name}"), *grad)?;
                operand::typed(name, grad, &self.device, DType::F32)?;
                attribute.spec.check_len(name, grad.len(), part.rows().len())?;
                self.written.avoid(name, grad).and(written.avoid(name, grad))?;
            }
        }
        visible.map_or(Ok(()), |mask| self.check_mask(mask).and(written.avoid("the mask", mask)))
    }

    pub(super) fn check_mask(&self, mask: &Buffer) -> Checked {
        let dtype = if mask.dtype() == DType::F32 { DType::F32 } else { DType::U32 };
        operand::typed("the mask", mask, &self.device, dtype)?;
        check::length("the mask", mask.len(), "a column", self.rows)?;
        self.written.avoid("the mask", mask)
    }
}
