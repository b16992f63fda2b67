//! The launches of a step: one for each attribute, or for each buffer of an attribute that needs several. With a mask,
//! a GPU takes row-major attributes together, so that it lists the visible rows once.

use cubecl::prelude::Numeric;
use cubestep_kernels::packed::adam::{
    ClampsLaunch, MAX_REGIONS, RegionLaunch, RowJobsLaunch, Walk, packed,
};
use cubestep_kernels::packed::rows::{ROWS_IN_JOB, row_moments};
use cubestep_kernels::tile::walk::TILE;

use super::held::layout::{AttributeSpec, Layout};
use super::held::storage::RowRange;
use super::held::strided::Strided;
use super::mask::Mask;
use super::settings::StepNumbers;
use crate::plan::limits::{LaunchShape, Work, address_for};
use crate::runtime::Buffer;
use crate::runtime::launch::{Binding, Launch, call_kernel};

/// What all launches of a step share.
pub(super) struct Common<'a> {
    pub table: &'a Buffer,
    pub visible: Mask<'a>,
}

/// Some rows of an attribute, with their gradient. The weights and the gradient must have the attribute's layout and
/// these rows, and nothing that a step writes may overlap anything else.
pub(super) struct Region<'a> {
    pub spec: &'a AttributeSpec,
    pub rows: &'a RowRange,
    pub weights: Strided,
    pub grad: &'a Buffer,
    pub numbers: StepNumbers,
}

impl Region<'_> {
    /// The columns that lie side by side in memory.
    fn across(&self) -> usize {
        if self.spec.layout == Layout::ColumnMajor { 1 } else { self.spec.width() }
    }

    /// Regions can share a launch if they have the same key, and it is `Some`.
    fn sharing_key(&self) -> Option<(usize, usize, u32)> {
        let rows = &self.rows.rows;
        let spec = self.spec;
        (self.across() == spec.width()).then_some((rows.start, rows.end, spec.missed_steps))
    }

    fn clamps(&self) -> ClampsLaunch {
        let numbers = &self.numbers;
        let k = numbers.coefficients.iter().map(|&value| value as f32).collect();
        ClampsLaunch::new(numbers.huge, numbers.max_update, numbers.saturated_m, numbers.least_v, k)
    }

    fn arg(&self) -> RegionLaunch {
        let grad_origin = self.grad.offset() + self.weights.origin;
        RegionLaunch::new(
            self.spec.columns.start,
            self.weights.arg(),
            grad_origin,
            self.rows.pairs.arg(),
        )
    }
}

impl<'a> Common<'a> {
    pub fn launches(&'a self, regions: &'a mut [Region]) -> Vec<Launch<'a>> {
        regions.sort_by_key(Region::sharing_key);
        if self.visible.is_float() {
            self.launches_as::<f32>(regions)
        } else {
            self.launches_as::<u32>(regions)
        }
    }

    /// `M` is the mask's type.
    fn launches_as<M: Numeric>(&'a self, regions: &'a [Region]) -> Vec<Launch<'a>> {
        let limits = self.table.device().limits();
        // A region has three bindings, beside those of the table and the mask.
        let together = match self.visible.0.is_some() && !limits.is_cpu {
            true => MAX_REGIONS.min((limits.max_bindings - 2) / 3),
            false => 1,
        };
        let alike = regions
            .chunk_by(|a, b| a.sharing_key().is_some() && a.sharing_key() == b.sharing_key());
        let updates =
            alike.flat_map(|alike| alike.chunks(together)).map(|regions| self.update::<M>(regions));
        let with_row_moment = regions.iter().filter(|region| region.spec.has_row_moment);
        with_row_moment.map(|region| self.row_moments::<M>(region)).chain(updates).collect()
    }

    fn shape(&self, regions: &[Region], jobs: usize) -> LaunchShape {
        let first = &regions[0];
        let limits = self.table.device().limits();
        let buffers = regions
            .iter()
            .flat_map(|region| [&region.weights.buffer, &region.rows.pairs.buffer, region.grad]);
        let address = address_for(Buffer::reach(buffers.chain(self.visible.0)));
        let elements = first.rows.rows.len() * first.spec.width();
        limits.shape(limits.vectors(false), Work::Rows, jobs, elements, address)
    }

    fn row_moments<M: Numeric>(&'a self, region: &'a Region) -> Launch<'a> {
        let rows = &region.rows.rows;
        let shape = self.shape(std::slice::from_ref(region), rows.len().div_ceil(ROWS_IN_JOB));
        let bindings = [
            Binding::updates([&region.rows.pairs.buffer]),
            Binding::reads([region.grad]),
            Binding::reads([self.table]),
            self.visible.binding(),
        ];
        // SAFETY: as in `update`.
        unsafe {
            Launch::new(
                shape,
                bindings,
                self.visible.is_float(),
                move |call, [moments, g, table, mask], _| {
                    let count = call.jobs(rows.len());
                    call_kernel!(
                        call,
                        row_moments::launch_unchecked::<M>,
                        moments.slice(),
                        g.slice(),
                        table.slice(),
                        self.visible.arg(mask, rows.start),
                        region.arg(),
                        region.clamps(),
                        count,
                        region.spec.width(),
                        call.team,
                    );
                },
            )
        }
    }

    fn update<M: Numeric>(&'a self, regions: &'a [Region]) -> Launch<'a> {
        let first = &regions[0];
        let limits = self.table.device().limits();
        let rows = first.rows.rows.len();
        let team = limits.team(limits.vectors(false), Work::Rows);
        let pairs = regions.iter().map(|region| &region.rows.pairs.buffer);
        let across: usize = regions.iter().map(Region::across).sum();
        let v_column = |region: &Region| region.spec.has_row_moment.then(|| region.spec.width());
        let walk = Walk {
            team,
            across: std::array::from_fn(|slot| regions.get(slot).map_or(0, Region::across)),
            v_column: std::array::from_fn(|slot| regions.get(slot).and_then(v_column)),
            compacts: self.visible.0.is_some() && across > 1 && !team.solo(),
            aligned_pairs: team.vector_access
                && pairs.clone().all(|pairs| pairs.offset().is_multiple_of(2)),
            keeps_broken: first.numbers.huge == f32::MAX,
        };
        // About a tile, in a number of rows that keeps each job on a cache line's edge.
        let rows_in_job =
            if walk.compacts { team.units } else { (TILE / across).max(1).next_multiple_of(32) };
        let jobs = rows.div_ceil(rows_in_job) * (first.spec.width() / first.across());
        let bindings = [
            Binding::updates(regions.iter().map(|region| &region.weights.buffer)),
            Binding::updates(pairs),
            Binding::reads(regions.iter().map(|region| region.grad)),
            Binding::reads([self.table]),
            self.visible.binding(),
        ];
        let shape = self.shape(regions, jobs);
        let constants = (walk, self.visible.is_float());
        // SAFETY: the regions have the same rows, and their views lie within their buffers. Each gradient has its weights'
        // layout, the table has every column and the mask every row. Nothing that is written overlaps anything else.
        unsafe {
            Launch::new(
                shape,
                bindings,
                constants,
                move |call, [w, moments, g, table, mask], (walk, _)| {
                    let work = RowJobsLaunch::new(rows, rows_in_job, call.jobs(jobs));
                    call_kernel!(
                        call,
                        packed::launch_unchecked::<M>,
                        w.slots(),
                        moments.slots(),
                        g.slots(),
                        table.slice(),
                        self.visible.arg(mask, first.rows.rows.start),
                        regions.iter().map(Region::arg).collect(),
                        work,
                        first.clamps(),
                        walk,
                    );
                },
            )
        }
    }
}
