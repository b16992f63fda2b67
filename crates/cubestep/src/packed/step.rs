//! The step: one launch for each attribute, or for each buffer of one that needs several.

use cubecl::prelude::Numeric;
use cubestep_kernels::packed::{BlockLaunch, LimitsLaunch, MaskLaunch, Walk, packed};

use super::attribute::Shape;
use super::storage::Segment;
use super::{Column, Layout, PackedAdam};
use crate::error::{Checked, Result, named};
use crate::launch::{self, Launch};
use crate::limits::{Work, address_for};
use crate::{Buffer, DType, TILE, check};

/// What all launches of a step share.
struct Common<'a> {
    table: &'a Buffer,
    visible: Option<&'a Buffer>,
    coefficients: &'a [f64],
    limits: (f32, f32),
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
        let grads: Vec<_> = grads.into_iter().take(2 * self.parts().count() + 1).collect();
        named("packed_adam", || self.advance(&grads, visible))
    }

    pub(super) fn advance(&mut self, grads: &[&Buffer], visible: Option<&Buffer>) -> Checked {
        self.check_step(grads, visible)?;
        let step = self.steps.saturating_add(1);
        let coefficients = self.shared.coefficients(step)?;
        if !self.table_is_current {
            self.table
                .copy_from(&self.columns.iter().flat_map(Column::values).collect::<Vec<_>>())?;
            self.table_is_current = true;
        }

        let common = Common {
            table: &self.table,
            visible,
            coefficients: &coefficients,
            limits: self.shared.limits(),
        };
        let (mut launches, mut grads) = (Vec::new(), grads);
        for attribute in &self.attributes {
            for segment in attribute.segments.iter().filter(|segment| !segment.rows.is_empty()) {
                let (shape, grad) = (&attribute.shape, grads[segment.part]);
                launches.push(match visible.map(Buffer::dtype) {
                    Some(DType::F32) => {
                        segment_launch::<f32>(&common, shape, segment, grad, u32::MAX >> 1)
                    }
                    _ => segment_launch::<u32>(&common, shape, segment, grad, u32::MAX),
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
        check::length(
            "the list of gradients",
            grads.len(),
            "the list of parts",
            self.parts().count(),
        )?;
        let parts = self
            .attributes
            .iter()
            .flat_map(|attribute| attribute.parts.iter().map(move |part| (attribute, part)));
        for ((attribute, part), grad) in parts.zip(grads) {
            let name = format_args!("the gradient of {:?}", part.name());
            check::operand(name, grad, &self.device, DType::F32)?;
            attribute.shape.check_len(name, grad.len(), part.rows().len())?;
            self.written.avoid(name, grad)?;
        }
        let Some(mask) = visible else { return Ok(()) };
        let dtype = if mask.dtype() == DType::F32 { DType::F32 } else { DType::U32 };
        check::operand("the mask", mask, &self.device, dtype)?;
        check::length("the mask", mask.len(), "a column", self.rows)?;
        self.written.avoid("the mask", mask)
    }
}

/// `M` is the mask's type, and a visible row has one of `bits`.
fn segment_launch<'a, M: Numeric>(
    common: &'a Common,
    shape: &'a Shape,
    segment: &'a Segment,
    grad: &'a Buffer,
    bits: u32,
) -> Launch<'a> {
    let (limits, rows) = (grad.device().limits(), segment.rows.len());
    let team = limits.team(Work::Table);
    let across = if shape.layout == Layout::ColumnMajor { 1 } else { shape.width() };
    let walk = Walk {
        team,
        across,
        compacts: common.visible.is_some() && across > 1 && !team.solo(),
        aligned_pairs: team.vector_access && segment.pairs.buffer.offset().is_multiple_of(2),
    };
    // About a tile, in a number of rows that keeps each job on a cache line's edge.
    let rows_in_job =
        if walk.compacts { team.units } else { (TILE / across).max(1).next_multiple_of(32) };
    let jobs = rows.div_ceil(rows_in_job) * (shape.width() / across);

    let buffers = || {
        [&segment.weights.buffer, &segment.pairs.buffer, grad, common.table]
            .into_iter()
            .chain(common.visible)
    };

    let grid = limits.grid(team, jobs, rows * shape.width(), address_for(Buffer::reach(buffers())));
    // SAFETY: the segment's sheets lie within their buffers, the gradient has the weights' layout, the
    // table has every column and the mask every row. Nothing that is written overlaps anything else.
    unsafe {
        Launch::new(grid, buffers().map(Some), walk, move |mut call| {
            let jobs = call.jobs(jobs);
            let mask_origin = common.visible.map_or(0, Buffer::offset) + segment.rows.start;
            let (weights, pairs) = (segment.weights.arg(), segment.pairs.arg());
            let grad_origin = grad.offset() + segment.weights.origin;
            let k = common.coefficients.iter().map(|&value| value as f32).collect();
            packed::launch_unchecked::<M>(
                call.client,
                call.cubes,
                call.units,
                call.address,
                call.args.buffer(),
                call.args.buffer(),
                call.args.buffer(),
                call.args.buffer(),
                MaskLaunch::new(call.args.slots(common.visible.iter().len()), mask_origin, bits),
                BlockLaunch::new(
                    rows,
                    rows_in_job,
                    shape.columns.start,
                    weights,
                    grad_origin,
                    pairs,
                ),
                LimitsLaunch::new(common.limits.0, common.limits.1, k),
                jobs,
                walk,
            );
        })
    }
}
