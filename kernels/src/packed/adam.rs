//! Packed Adam, for Gaussian splats: rows of splats, with settings for each column.
//!
//! ```text
//! clean(x, c) = 0 if x is not finite, else x limited to [-c, c]
//!
//! w, m, v = clean(each, huge)              g = clean(grad, column.grad_clip)
//! m = clean(b1 * m + (1 - b1) * g, huge)   v = min(b2 * v + (1 - b2) * g * g, huge)
//! u = column.lr * m / (1 - b1^t) / (sqrt(max(v, least_v) / (1 - b2^t)) + eps)
//! w = clamp(w - clean(u, max_update), column.min, column.max)
//! ```
//!
//! A `v` that has reached `huge` is *saturated*: it understates the gradients, so `m` is then
//! limited to match. With `huge` off, that happens at the largest f32.
//!
//! A region may have one `v` for each row, which `rows.rs` has brought up to date before this kernel reads it.
//!
//! With `huge` off, a weight that is not finite stays so.
//!
//! An element of a visible row moves 28 bytes, and an element of a hidden row moves none. Rows are seldom a whole
//! number of vectors, so neighbouring units take neighbouring scalars, several at a time.

use cubecl::prelude::*;

use crate::number::format::{INFINITE, MAGNITUDE, is_finite};
use crate::number::order::settled_one;
use crate::packed::strided::Strided;
use crate::rules::adam::{descent, moments};
use crate::tile::slots::Slots;
use crate::tile::walk::{Team, member, team_jobs};

/// A column's `[lr, grad_clip, min, max]`.
pub type Column = Vector<f32, Const<4>>;
type One = Vector<f32, Const<1>>;
type Pair = Vector<f32, Const<2>>;

/// Elements that a unit has in flight.
const BURST: usize = 4;

/// The settings that all columns share. A limit that is off is `f32::MAX`.
#[derive(CubeType, CubeLaunch)]
pub struct Clamps {
    pub huge: f32,
    pub max_update: f32,
    /// The largest magnitude of an `m` whose `v` is saturated.
    pub saturated_m: f32,
    /// The least `v` that the update divides by.
    pub least_v: f32,
    /// Adam's coefficients.
    pub k: Sequence<f32>,
}

#[cube]
pub(super) fn clean(x: f32, limit: f32) -> f32 {
    select(is_finite(x), clamp(x, -limit, limit), 0.0f32)
}

/// The `v` to store, where a step has taken `old` to `new`. It is `huge` if either is past `huge`.
#[cube]
pub(super) fn saturating(old: f32, new: f32, huge: f32) -> f32 {
    // Fast-math would not respect an infinity, so the bits are compared.
    let bits = u32::reinterpret(settled_one(old));
    let was_past = bits > u32::reinterpret(huge) && bits <= INFINITE;
    select(is_finite(new) && !was_past, clamp(new, -huge, huge), huge)
}

/// The new weight and `[m, v]` pair of one element.
#[cube]
pub fn packed_adam(
    weight: f32,
    grad: f32,
    pair: Pair,
    column: Column,
    clamps: &Clamps,
    #[comptime] keeps_broken: bool,
    #[comptime] has_new_v: bool,
) -> (f32, Pair) {
    let (m, v) = moments::<Const<1>>(
        One::new(clean(pair.extract(0usize), clamps.huge)),
        One::new(clean(pair.extract(1usize), clamps.huge)),
        One::new(clean(grad, column.extract(1usize))),
        1.0f32,
        &clamps.k,
    );
    let v = if comptime!(has_new_v) {
        pair.extract(1usize)
    } else {
        saturating(pair.extract(1usize), v.extract(0usize), clamps.huge)
    };
    let m = clean(m.extract(0usize), select(v < clamps.huge, clamps.huge, clamps.saturated_m));
    let lr = One::new(column.extract(0usize));
    let update = descent::<Const<1>>(One::new(m), One::new(max(v, clamps.least_v)), lr, &clamps.k);
    let moved = clean(weight, clamps.huge) - clean(update.extract(0usize), clamps.max_update);
    let mut new = Pair::new(m);
    new.insert(1usize, v);
    let least = column.extract(2usize);
    let most = column.extract(3usize);
    let mut result = clamp(moved, least, most);
    if comptime!(keeps_broken) {
        // A trainer must see a broken weight to prune it. Only a bound that is on catches an infinity.
        let bits = u32::reinterpret(weight);
        let bound = select(bits == INFINITE, most, least);
        let is_caught = bits & MAGNITUDE == INFINITE && bound.abs() != f32::MAX;
        let broken = select(is_caught, u32::reinterpret(bound), bits);
        result = f32::reinterpret(select(is_finite(weight), u32::reinterpret(result), broken));
    }
    (result, new)
}

/// The most regions of one launch.
pub const MAX_REGIONS: usize = 8;

/// The rows of one launch.
#[derive(CubeType, CubeLaunch)]
pub struct RowJobs {
    pub rows: usize,
    /// The rows that a team takes. Of each region, it takes `Walk::across` columns of them.
    pub rows_in_job: usize,
    pub jobs: usize,
}

/// Some columns of a launch's rows, and where they lie.
#[derive(CubeType, CubeLaunch)]
pub struct Region {
    /// The index of the first column's settings.
    pub first_column: usize,
    pub weights: Strided,
    pub grad_origin: usize,
    /// Where each `m` lies. Its `v` follows it, unless the row has one `v`.
    pub pairs: Strided,
}

/// Which rows are visible.
#[derive(CubeType, CubeLaunch)]
pub struct Mask<M: Numeric> {
    /// The mask's one allocation, or none if all rows are visible.
    pub data: Slots<M>,
    pub origin: usize,
    /// A row is visible if its mask value has any of these bits. For a float mask, they leave out the sign.
    pub bits: u32,
}

#[cube]
impl<M: Numeric> Mask<M> {
    pub(super) fn shows(&self, row: usize) -> bool {
        u32::reinterpret(self.data[0][self.origin + row]) & self.bits != 0
    }
}

/// How a launch goes over its regions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Walk {
    pub team: Team,
    /// Of each region, the columns that lie side by side in memory: all if row-major, else 1. As a constant, it
    /// makes the division that finds an element's row cheap.
    pub across: [usize; MAX_REGIONS],
    /// Of each region with one `v` for each row, the column of its moments that holds `v`.
    pub v_column: [Option<usize>; MAX_REGIONS],
    /// Whether a team first lists its visible rows, so that no unit idles on a hidden row. A job then has one row
    /// for each unit.
    pub compacts: bool,
    /// Whether a pair can be moved as a vector.
    pub aligned_pairs: bool,
    /// Whether a weight that is not finite stays so, which it does when `huge` is off.
    pub keeps_broken: bool,
}

/// Fills `list` with the visible rows among the `rows` rows from `first` on, and returns their number.
#[cube]
fn list_visible<M: Numeric>(list: &mut [u32], mask: &Mask<M>, first: usize, rows: usize) -> usize {
    let count = Shared::<[Atomic<u32>]>::new_slice(1usize);
    if UNIT_POS == 0 {
        count[0].store(0);
    }
    sync_cube();
    if (UNIT_POS as usize) < rows {
        // The order differs from run to run, which an element-wise update cannot show.
        let visible = mask.shows(first + UNIT_POS as usize);
        if visible {
            list[count[0].fetch_add(1) as usize] = UNIT_POS;
        }
    }
    sync_cube();
    count[0].load() as usize
}

/// One element that a unit has loaded, or a gap.
#[derive(CubeType)]
struct Element {
    active: bool,
    row: usize,
    column: usize,
    weight: f32,
    grad: f32,
    pair: Pair,
}

#[cube]
fn load(
    weights: &[f32],
    pairs: &[f32],
    grad: &[f32],
    region: &Region,
    row: usize,
    column: usize,
    active: bool,
    #[comptime] walk: Walk,
    #[comptime] v_column: Option<usize>,
) -> Element {
    let mut weight = 0.0f32;
    let mut gradient = 0.0f32;
    let mut pair = Pair::zeroed();
    if active {
        let index = region.weights.index(row, column);
        let pair_index = region.pairs.index(row, column);
        weight = weights[index];
        gradient = grad[region.grad_origin + (index - region.weights.origin)];
        if comptime!(v_column.is_some()) {
            pair.insert(0usize, pairs[pair_index]);
            pair.insert(1usize, pairs[region.pairs.index(row, comptime!(v_column.unwrap_or(0)))]);
        } else if comptime!(walk.aligned_pairs) {
            pair = pairs.as_vectorized().with_vector_size::<Const<2>>()[pair_index / 2];
        } else {
            pair.insert(0usize, pairs[pair_index]);
            pair.insert(1usize, pairs[pair_index + 1]);
        }
    }
    Element { active, row, column, weight, grad: gradient, pair }
}

#[cube]
fn update(
    weights: &mut [f32],
    pairs: &mut [f32],
    columns: &[Column],
    region: &Region,
    clamps: &Clamps,
    old: &Element,
    #[comptime] walk: Walk,
    #[comptime] has_row_v: bool,
) {
    if old.active {
        let column = columns[region.first_column + old.column];
        let (weight, pair) = packed_adam(
            old.weight,
            old.grad,
            old.pair,
            column,
            clamps,
            walk.keeps_broken,
            has_row_v,
        );
        let pair_index = region.pairs.index(old.row, old.column);
        weights[region.weights.index(old.row, old.column)] = weight;
        if comptime!(has_row_v) {
            pairs[pair_index] = pair.extract(0usize);
        } else if comptime!(walk.aligned_pairs) {
            pairs.as_vectorized_mut().with_vector_size_mut::<Const<2>>()[pair_index / 2] = pair;
        } else {
            pairs[pair_index] = pair.extract(0usize);
            pairs[pair_index + 1] = pair.extract(1usize);
        }
    }
}

/// Updates regions that have the same rows. The jobs go down the rows, and then on to the next `walk.across` columns.
/// Each of `weights`, `pairs` and `grads` has a slot for each region.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn packed<M: Numeric>(
    weights: &mut Slots<f32>,
    pairs: &mut Slots<f32>,
    grads: &Slots<f32>,
    columns: &[Column],
    mask: &Mask<M>,
    regions: &Sequence<Region>,
    work: &RowJobs,
    clamps: &Clamps,
    #[comptime] walk: Walk,
) {
    let units = comptime!(walk.team.units);
    let mut lists = Sequence::<Shared<[u32]>>::new();
    if comptime!(walk.compacts) {
        lists.push(Shared::<[u32]>::new_slice(units));
    }
    let (first_job, end) = team_jobs(work.jobs, walk.team);
    for job in first_job..end {
        let jobs_down = work.rows.div_ceil(work.rows_in_job);
        let first_row = job % jobs_down * work.rows_in_job;
        let mut rows = min(work.rows_in_job, work.rows - first_row);
        if comptime!(walk.compacts) {
            rows = list_visible::<M>(&mut lists[0], mask, first_row, rows);
        }
        #[unroll]
        for slot in 0..regions.len() {
            let region = regions.index(slot);
            let across = comptime!(walk.across[slot]);
            let first_column = job / jobs_down * across;
            let count = rows * across;
            for start in range_stepped(member(walk.team), count, comptime!(units * BURST)) {
                let mut burst = Sequence::<Element>::new();
                #[unroll]
                for i in 0..BURST {
                    let wanted = start + comptime!(i * units);
                    let element = min(wanted, count - 1);
                    let mut row = element / across;
                    let mut active = wanted < count;
                    if comptime!(walk.compacts) {
                        row = lists[0][row] as usize;
                    } else if comptime!(mask.data.len() == 1) {
                        active = active && mask.shows(first_row + row);
                    }
                    burst.push(load(
                        weights.index(slot),
                        pairs.index(slot),
                        grads.index(slot),
                        region,
                        first_row + row,
                        first_column + element % across,
                        active,
                        walk,
                        comptime!(walk.v_column[slot]),
                    ));
                }
                #[unroll]
                for i in 0..BURST {
                    update(
                        weights.index_mut(slot),
                        pairs.index_mut(slot),
                        columns,
                        region,
                        clamps,
                        &burst[i],
                        walk,
                        comptime!(walk.v_column[slot].is_some()),
                    );
                }
            }
        }
    }
}
