//! The step: one launch for each attribute, or for each buffer of an attribute that needs several.

use cubecl::prelude::Numeric;
use cubestep_kernels::packed::adam::{ClampsLaunch, MaskLaunch, RegionLaunch, Walk, packed};
use cubestep_kernels::tile::walk::TILE;

use super::PackedAdam;
use super::layout::{AttributeSpec, Layout};
use super::settings::Column;
use super::storage::RowRange;
use crate::check;
use crate::dtype::DType;
use crate::error::{Checked, Result, named};
use crate::plan::limits::{Work, address_for};
use crate::runtime::capture::UploadMark;
use crate::runtime::launch::{self, Binding, Launch};
use crate::runtime::{Buffer, operand};

/// What all launches of a step share.
struct Common<'a> {
    table: &'a Buffer,
    visible: Option<&'a Buffer>,
    coefficients: &'a [f64],
    /// `huge` and `max_update`.
    clamps: (f32, f32),
}

impl PackedAdam {
    /// Takes a step on the device's stream, without waiting for it.
    ///
    /// `grads` has a buffer for each of the [`parts`](Self::parts), laid out as its weights are.
    /// `visible` has a u32 or an f32 for each row. A row whose value is zero keeps its bits, and is not read.
    pub fn step<'a>(
        &mut self,
        grads: impl IntoIterator<Item = &'a Buffer>,
        visible: Option<&Buffer>,
    ) -> Result<()> {
        named("packed_adam", || {
            let grads =
                operand::one_for_each_part("the list of gradients", grads, self.parts().count())?;
            self.advance(&grads, visible)
        })
    }

    pub(super) fn advance(&mut self, grads: &[&Buffer], visible: Option<&Buffer>) -> Checked {
        self.check_step(grads, visible)?;
        let step = self.steps.saturating_add(1);
        let coefficients = self.shared.coefficients(step)?;
        if !self.table_is_current || self.table_uploaded.is_void(self.device.client()) {
            self.table
                .copy_from(&self.columns.iter().flat_map(Column::values).collect::<Vec<_>>())?;
            (self.table_is_current, self.table_uploaded) =
                (true, UploadMark::now(self.device.client()));
        }

        let common = Common {
            table: &self.table,
            visible,
            coefficients: &coefficients,
            clamps: self.shared.clamps(),
        };
        let (mut launches, mut grads) = (Vec::new(), grads);
        for attribute in &self.attributes {
            for row_range in
                attribute.row_ranges.iter().filter(|row_range| !row_range.rows.is_empty())
            {
                let (spec, grad) = (&attribute.spec, grads[row_range.part]);
                launches.push(match visible.map(Buffer::dtype) {
                    Some(DType::F32) => {
                        rows_launch::<f32>(&common, spec, row_range, grad, u32::MAX >> 1)
                    }
                    _ => rows_launch::<u32>(&common, spec, row_range, grad, u32::MAX),
                });
            }
            grads = &grads[attribute.parts.len()..];
        }
        launch::run(&self.device, &launches)?;
        drop(launches);
        self.steps = step;
        Ok(())
    }

    fn check_step(&self, grads: &[&Buffer], visible: Option<&Buffer>) -> Checked {
        let parts = self
            .attributes
            .iter()
            .flat_map(|attribute| attribute.parts.iter().map(move |part| (attribute, part)));
        for ((attribute, part), grad) in parts.zip(grads) {
            let name = format_args!("the gradient of {:?}", part.name());
            operand::typed(name, grad, &self.device, DType::F32)?;
            attribute.spec.check_len(name, grad.len(), part.rows().len())?;
            self.written.avoid(name, grad)?;
        }
        let Some(mask) = visible else { return Ok(()) };
        let dtype = if mask.dtype() == DType::F32 { DType::F32 } else { DType::U32 };
        operand::typed("the mask", mask, &self.device, dtype)?;
        check::length("the mask", mask.len(), "a column", self.rows)?;
        self.written.avoid("the mask", mask)
    }
}

/// `M` is the mask's type, and a row is visible if its mask value has any of `bits`.
fn rows_launch<'a, M: Numeric>(
    common: &'a Common,
    spec: &'a AttributeSpec,
    row_range: &'a RowRange,
    grad: &'a Buffer,
    bits: u32,
) -> Launch<'a> {
    let (limits, rows) = (grad.device().limits(), row_range.rows.len());
    let team = limits.team(limits.vectors(false), Work::Rows);
    let across = if spec.layout == Layout::ColumnMajor { 1 } else { spec.width() };
    let walk = Walk {
        team,
        across,
        compacts: common.visible.is_some() && across > 1 && !team.solo(),
        aligned_pairs: team.vector_access && row_range.pairs.buffer.offset().is_multiple_of(2),
        keeps_broken: common.clamps.0 == f32::MAX,
    };
    // About a tile, in a number of rows that keeps each job on a cache line's edge.
    let rows_in_job =
        if walk.compacts { team.units } else { (TILE / across).max(1).next_multiple_of(32) };
    let jobs = rows.div_ceil(rows_in_job) * (spec.width() / across);

    let (weights, pairs) = (&row_range.weights.buffer, &row_range.pairs.buffer);
    let address =
        address_for(Buffer::reach([weights, pairs, grad].into_iter().chain(common.visible)));
    let shape = limits.shape(limits.vectors(false), Work::Rows, jobs, rows * spec.width(), address);
    let bindings = [
        Binding::updates([weights]),
        Binding::updates([pairs]),
        Binding::reads([grad]),
        Binding::reads([common.table]),
        Binding::reads(common.visible),
    ];
    // SAFETY: the views of `row_range` lie within their buffers, the gradient has the weights' layout, the table
    // has every column and the mask every row. Nothing that is written overlaps anything else.
    unsafe {
        Launch::new(
            shape,
            bindings,
            (walk, bits),
            move |call, [w, moments, g, table, mask], (walk, bits)| {
                let jobs = call.jobs(jobs);
                let mask_origin = common.visible.map_or(0, Buffer::offset) + row_range.rows.start;
                let (weights, pairs) = (row_range.weights.arg(), row_range.pairs.arg());
                let grad_origin = grad.offset() + row_range.weights.origin;
                let k = common.coefficients.iter().map(|&value| value as f32).collect();
                packed::launch_unchecked::<M>(
                    call.client,
                    call.cubes,
                    call.units,
                    call.address,
                    w.slice(),
                    moments.slice(),
                    g.slice(),
                    table.slice(),
                    MaskLaunch::new(mask.slots(), mask_origin, bits),
                    RegionLaunch::new(
                        rows,
                        rows_in_job,
                        spec.columns.start,
                        weights,
                        grad_origin,
                        pairs,
                    ),
                    ClampsLaunch::new(common.clamps.0, common.clamps.1, k),
                    jobs,
                    walk,
                );
            },
        )
    }
}
