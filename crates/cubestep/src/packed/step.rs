//! The step: one launch for each attribute, or for each buffer of an attribute that needs several. With a mask,
//! a GPU takes row-major attributes together, so that it lists the visible rows once.

use cubecl::prelude::Numeric;
use cubestep_kernels::packed::adam::{
    ClampsLaunch, MAX_REGIONS, MaskLaunch, RegionLaunch, RowJobsLaunch, Walk, packed,
};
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

/// Some rows of an attribute, with their gradient.
#[derive(Clone, Copy)]
struct Region<'a> {
    spec: &'a AttributeSpec,
    rows: &'a RowRange,
    grad: &'a Buffer,
}

impl Region<'_> {
    /// The columns that lie side by side in memory.
    fn across(&self) -> usize {
        if self.spec.layout == Layout::ColumnMajor { 1 } else { self.spec.width() }
    }

    /// Regions can share a launch if they have the same key, and it is `Some`.
    fn sharing_key(&self) -> Option<(usize, usize)> {
        (self.across() == self.spec.width()).then_some((self.rows.rows.start, self.rows.rows.end))
    }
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
        let (mut regions, mut grads) = (Vec::new(), grads);
        for attribute in &self.attributes {
            let ranges = attribute.row_ranges.iter().filter(|range| !range.rows.is_empty());
            regions.extend(ranges.map(|rows| Region {
                spec: &attribute.spec,
                rows,
                grad: grads[rows.part],
            }));
            grads = &grads[attribute.parts.len()..];
        }
        regions.sort_by_key(Region::sharing_key);
        let limits = self.device.limits();
        // A region has three bindings, beside those of the table and the mask.
        let together = match visible.is_some() && !limits.is_cpu {
            true => MAX_REGIONS.min((limits.max_bindings - 2) / 3),
            false => 1,
        };
        let alike = regions
            .chunk_by(|a, b| a.sharing_key().is_some() && a.sharing_key() == b.sharing_key());
        let launches = alike.flat_map(|alike| alike.chunks(together)).map(|regions| match visible
            .map(Buffer::dtype)
        {
            Some(DType::F32) => rows_launch::<f32>(&common, regions, u32::MAX >> 1),
            _ => rows_launch::<u32>(&common, regions, u32::MAX),
        });
        let launches: Vec<_> = launches.collect();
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
fn rows_launch<'a, M: Numeric>(common: &'a Common, regions: &'a [Region], bits: u32) -> Launch<'a> {
    let (first, limits) = (regions[0], common.table.device().limits());
    let (rows, team) = (first.rows.rows.len(), limits.team(limits.vectors(false), Work::Rows));
    let weights = regions.iter().map(|region| &region.rows.weights.buffer);
    let pairs = regions.iter().map(|region| &region.rows.pairs.buffer);
    let grads = regions.iter().map(|region| region.grad);
    let across: usize = regions.iter().map(Region::across).sum();
    let walk = Walk {
        team,
        across: std::array::from_fn(|slot| regions.get(slot).map_or(0, Region::across)),
        compacts: common.visible.is_some() && across > 1 && !team.solo(),
        aligned_pairs: team.vector_access
            && pairs.clone().all(|pairs| pairs.offset().is_multiple_of(2)),
        keeps_broken: common.clamps.0 == f32::MAX,
    };
    // About a tile, in a number of rows that keeps each job on a cache line's edge.
    let rows_in_job =
        if walk.compacts { team.units } else { (TILE / across).max(1).next_multiple_of(32) };
    let jobs = rows.div_ceil(rows_in_job) * (first.spec.width() / first.across());
    let buffers = weights.clone().chain(pairs.clone()).chain(grads.clone()).chain(common.visible);
    let (address, elements) = (address_for(Buffer::reach(buffers)), rows * first.spec.width());
    let shape = limits.shape(limits.vectors(false), Work::Rows, jobs, elements, address);
    let bindings = [
        Binding::updates(weights),
        Binding::updates(pairs),
        Binding::reads(grads),
        Binding::reads([common.table]),
        Binding::reads(common.visible),
    ];
    // SAFETY: the regions have the same rows, and their views lie within their buffers. Each gradient has its weights'
    // layout, the table has every column and the mask every row. Nothing that is written overlaps anything else.
    unsafe {
        Launch::new(
            shape,
            bindings,
            (walk, bits),
            move |call, [w, moments, g, table, mask], (walk, bits)| {
                let work = RowJobsLaunch::new(rows, rows_in_job, call.jobs(jobs));
                let mask_origin = common.visible.map_or(0, Buffer::offset) + first.rows.rows.start;
                let regions = regions.iter().map(|Region { spec, rows, grad }| {
                    let grad_origin = grad.offset() + rows.weights.origin;
                    RegionLaunch::new(
                        spec.columns.start,
                        rows.weights.arg(),
                        grad_origin,
                        rows.pairs.arg(),
                    )
                });
                let k = common.coefficients.iter().map(|&value| value as f32).collect();
                packed::launch_unchecked::<M>(
                    call.client,
                    call.cubes,
                    call.units,
                    call.address,
                    w.slots(),
                    moments.slots(),
                    g.slots(),
                    table.slice(),
                    MaskLaunch::new(mask.slots(), mask_origin, bits),
                    regions.collect(),
                    work,
                    ClampsLaunch::new(common.clamps.0, common.clamps.1, k),
                    walk,
                );
            },
        )
    }
}
