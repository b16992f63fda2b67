//! Setting moments to zero.

use std::ops::{Range, RangeBounds};

use cubecl::prelude::Numeric;
use cubestep_kernels::packed::rows::{ROWS_IN_JOB, zero_rows};

use super::PackedAdam;
use super::held::storage::SplatArray;
use super::held::strided::Strided;
use super::mask::Mask;
use crate::check;
use crate::error::{Checked, ErrorKind, Result, named};
use crate::plan::limits::{Work, address_for};
use crate::plan::span::overlap;
use crate::runtime::Buffer;
use crate::runtime::launch::{self, Binding, Launch, call_kernel};

/// Some columns of one array, in some rows of the scene.
struct Target {
    table: Strided,
    rows: Range<usize>,
    width: usize,
}

impl PackedAdam {
    /// Sets the moments of some columns to zero, as a reset of the opacities needs. Of an attribute with a second
    /// moment for each row, `columns` must take all columns or none.
    pub fn reset_moments(&mut self, columns: impl RangeBounds<usize>) -> Result<()> {
        named("reset_moments", || self.reset(columns, Mask(None)))
    }

    /// [`reset_moments`](Self::reset_moments) in the rows whose value in `mask`, a u32 or an f32, is not zero. It is
    /// for splats that were moved in place, and does not wait for the device.
    pub fn reset_moments_where(
        &mut self,
        columns: impl RangeBounds<usize>,
        mask: &Buffer,
    ) -> Result<()> {
        named("reset_moments", || {
            self.check_mask(mask).and_then(|()| self.reset(columns, Mask(Some(mask))))
        })
    }

    fn reset(&self, columns: impl RangeBounds<usize>, mask: Mask) -> Checked {
        let columns = check::range("the columns", columns, 0..self.columns.len())?;
        let mut targets = Vec::new();
        for attribute in &self.attributes {
            let spec = &attribute.spec;
            let own = overlap(&attribute.spec.columns, &columns);
            if spec.has_row_moment && !own.is_empty() && own != spec.columns {
                return Err(ErrorKind::Combination {
                    first: format!("a reset of only some columns of {:?}", spec.name),
                    second: "a second moment for each row".into(),
                });
            }
            for row_range in attribute
                .row_ranges
                .iter()
                .filter(|range| !range.rows.is_empty() && !own.is_empty())
            {
                targets.extend([SplatArray::ExpAvg, SplatArray::ExpAvgSq].map(|array| Target {
                    table: attribute.view(array, row_range).at(0, own.start - spec.columns.start),
                    rows: row_range.rows.clone(),
                    width: own.len().min(attribute.width(array)),
                }));
            }
        }
        let launch = if mask.is_float() { Target::launch::<f32> } else { Target::launch::<u32> };
        launch::run(
            &self.device,
            &targets.iter().map(|target| launch(target, mask)).collect::<Vec<_>>(),
        )
    }
}

impl Target {
    /// `M` is the mask's type.
    fn launch<'a, M: Numeric>(&'a self, mask: Mask<'a>) -> Launch<'a> {
        let buffer = &self.table.buffer;
        let rows = self.rows.len();
        let limits = buffer.device().limits();
        let reach = Buffer::reach([buffer].into_iter().chain(mask.0));
        let jobs = rows.div_ceil(ROWS_IN_JOB);
        let elements = rows * self.width;
        let shape =
            limits.shape(limits.vectors(false), Work::Rows, jobs, elements, address_for(reach));
        let bindings = [Binding::updates([buffer]), mask.binding()];
        // SAFETY: the table lies within its buffer. The mask has every row, and overlaps no moments.
        unsafe {
            Launch::new(shape, bindings, mask.is_float(), move |call, [target, bound], _| {
                let rows = call.jobs(rows);
                call_kernel!(
                    call,
                    zero_rows::launch_unchecked::<M>,
                    target.slice(),
                    mask.arg(bound, self.rows.start),
                    self.table.arg(),
                    rows,
                    self.width,
                    call.team,
                );
            })
        }
    }
}
