//! Packed Adam, for Gaussian splats: rows of splats, with settings for each column.
//!
//! ```text
//! clean(x, c) = 0 if x is not finite, else x limited to [-c, c]
//!
//! w, m, v = clean(each, huge)              g = clean(grad, column.grad_clip)
//! m = clean(b1 * m + (1 - b1) * g, huge)   v = clean(b2 * v + (1 - b2) * g * g, huge)
//! u = column.lr * m / (1 - b1^t) / (sqrt(max(v, 0) / (1 - b2^t)) + eps)
//! w = clamp(w - clean(u, max_update), column.min, column.max)
//! ```
//!
//! An element of a visible row moves 28 bytes, and one of an unseen row none. Rows are seldom a whole
//! number of vectors, so neighbouring units take neighbouring scalars, several at a time.

use cubecl::prelude::*;

use crate::adam::{descent, moments};
use crate::sheet::Sheet;
use crate::squares::is_finite;
use crate::walk::{Team, member, share};

/// A column's `[lr, grad_clip, min, max]`.
pub type Column = Vector<f32, Const<4>>;
type One = Vector<f32, Const<1>>;
type Pair = Vector<f32, Const<2>>;

/// Elements that a unit has in flight.
const BURST: usize = 4;

/// What holds for all columns. A limit that is off is `f32::MAX`.
#[derive(CubeType, CubeLaunch)]
pub struct Limits {
    pub huge: f32,
    pub max_update: f32,
    /// Adam's coefficients.
    pub k: Sequence<f32>,
}

#[cube]
fn clean(x: f32, limit: f32) -> f32 {
    select(is_finite(x), clamp(x, -limit, limit), 0.0f32)
}

/// The new weight and `[m, v]` pair of one element.
#[cube]
pub fn packed_adam(
    weight: f32,
    grad: f32,
    pair: Pair,
    column: Column,
    limits: &Limits,
) -> (f32, Pair) {
    let (m, v) = moments::<Const<1>>(
        One::new(clean(pair.extract(0usize), limits.huge)),
        One::new(clean(pair.extract(1usize), limits.huge)),
        One::new(clean(grad, column.extract(1usize))),
        &limits.k,
    );
    let m = clean(m.extract(0usize), limits.huge);
    let v = clean(v.extract(0usize), limits.huge);
    let lr = One::new(column.extract(0usize));
    let update = descent::<Const<1>>(One::new(m), One::new(max(v, 0.0f32)), lr, &limits.k);
    let moved = clean(weight, limits.huge) - clean(update.extract(0usize), limits.max_update);
    let mut new = Pair::new(m);
    new.insert(1usize, v);
    (clamp(moved, column.extract(2usize), column.extract(3usize)), new)
}

/// The rows and columns of one launch, and where they lie.
#[derive(CubeType, CubeLaunch)]
pub struct Block {
    pub rows: usize,
    /// The rows that a team takes. It takes `Walk::across` columns of them.
    pub rows_in_job: usize,
    /// The index of the first column's settings.
    pub first_column: usize,
    pub weights: Sheet,
    pub grad_origin: usize,
    /// Where each `m` lies. Its `v` follows it.
    pub pairs: Sheet,
}

/// Which rows are visible.
#[derive(CubeType, CubeLaunch)]
pub struct Mask<M: Numeric> {
    /// No allocation if all are, or one.
    pub data: crate::slots::Slots<M>,
    pub origin: usize,
    /// The bits of which a visible row has one. That leaves out the sign of a float.
    pub bits: u32,
}

#[cube]
impl<M: Numeric> Mask<M> {
    fn shows(&self, row: usize) -> bool {
        u32::reinterpret(self.data[0][self.origin + row]) & self.bits != 0
    }
}

/// How a launch goes over its block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Walk {
    pub team: Team,
    /// The columns that lie side by side in memory: all if row-major, else 1. As a constant, it makes
    /// the division that finds an element's row cheap.
    pub across: usize,
    /// Whether a team first lists its visible rows, so that its units are all busy with those. It then
    /// has a row for each unit.
    pub compacts: bool,
    /// Whether a pair can be moved as a vector.
    pub aligned_pairs: bool,
}

/// Writes the visible ones among `rows` rows from `first` on to `list`, and counts them.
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
struct Loaded {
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
    block: &Block,
    row: usize,
    column: usize,
    active: bool,
    #[comptime] walk: Walk,
) -> Loaded {
    let mut weight = 0.0f32;
    let mut gradient = 0.0f32;
    let mut pair = Pair::zeroed();
    if active {
        let (index, pair_index) =
            (block.weights.index(row, column), block.pairs.index(row, column));
        weight = weights[index];
        gradient = grad[block.grad_origin + (index - block.weights.origin)];
        if comptime!(walk.aligned_pairs) {
            pair = pairs.as_vectorized().with_vector_size::<Const<2>>()[pair_index / 2];
        } else {
            pair.insert(0usize, pairs[pair_index]);
            pair.insert(1usize, pairs[pair_index + 1]);
        }
    }
    Loaded { active, row, column, weight, grad: gradient, pair }
}

#[cube]
fn update(
    weights: &mut [f32],
    pairs: &mut [f32],
    columns: &[Column],
    block: &Block,
    limits: &Limits,
    old: &Loaded,
    #[comptime] walk: Walk,
) {
    if old.active {
        let column = columns[block.first_column + old.column];
        let (weight, pair) = packed_adam(old.weight, old.grad, old.pair, column, limits);
        let pair_index = block.pairs.index(old.row, old.column);
        weights[block.weights.index(old.row, old.column)] = weight;
        if comptime!(walk.aligned_pairs) {
            pairs.as_vectorized_mut().with_vector_size_mut::<Const<2>>()[pair_index / 2] = pair;
        } else {
            pairs[pair_index] = pair.extract(0usize);
            pairs[pair_index + 1] = pair.extract(1usize);
        }
    }
}

/// Updates a block. Its jobs go down the rows, and then on to the next `walk.across` columns.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn packed<M: Numeric>(
    weights: &mut [f32],
    pairs: &mut [f32],
    grad: &[f32],
    columns: &[Column],
    mask: &Mask<M>,
    block: &Block,
    limits: &Limits,
    jobs: usize,
    #[comptime] walk: Walk,
) {
    let units = comptime!(walk.team.units);
    let mut lists = Sequence::<Shared<[u32]>>::new();
    if comptime!(walk.compacts) {
        lists.push(Shared::<[u32]>::new_slice(units));
    }
    let (first_job, end) = share(jobs, walk.team);
    for job in first_job..end {
        let jobs_down = block.rows.div_ceil(block.rows_in_job);
        let first_row = job % jobs_down * block.rows_in_job;
        let first_column = job / jobs_down * walk.across;
        let mut rows = min(block.rows_in_job, block.rows - first_row);
        if comptime!(walk.compacts) {
            rows = list_visible::<M>(&mut lists[0], mask, first_row, rows);
        }
        let count = rows * walk.across;
        for start in range_stepped(member(walk.team), count, comptime!(units * BURST)) {
            let mut burst = Sequence::<Loaded>::new();
            #[unroll]
            for i in 0..BURST {
                let wanted = start + comptime!(i * units);
                let element = min(wanted, count - 1);
                let mut row = element / walk.across;
                let mut active = wanted < count;
                if comptime!(walk.compacts) {
                    row = lists[0][row] as usize;
                } else if comptime!(mask.data.len() == 1) {
                    active = active && mask.shows(first_row + row);
                }
                let column = first_column + element % walk.across;
                burst.push(load(
                    &*weights,
                    &*pairs,
                    grad,
                    block,
                    first_row + row,
                    column,
                    active,
                    walk,
                ));
            }
            #[unroll]
            for i in 0..BURST {
                update(weights, pairs, columns, block, limits, &burst[i], walk);
            }
        }
    }
}
