//! How large the work memory is, and how tensors take turns in it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use cubestep_kernels::matrix::product::stride;
use cubestep_kernels::matrix::program::signal_words;
use cubestep_kernels::tile::walk::TILE;

use super::layout::Matrices;
use crate::plan::limits::{Limits, Nvidia};
use crate::plan::span::pieces;

/// The most bytes in each buffer, unless one matrix needs more. Less would leave an H100 with too few
/// tiles of a large model to fill it.
const ROOM: WorkRoom = WorkRoom { matrices: 256 << 20, squares: 64 << 20, stage: 256 << 20 };

/// Bytes in each of the work memory's buffers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct WorkRoom {
    pub matrices: usize,
    pub squares: usize,
    pub stage: usize,
}

impl WorkRoom {
    fn combined(self, other: Self, combine: impl Fn(usize, usize) -> usize) -> Self {
        Self {
            matrices: combine(self.matrices, other.matrices),
            squares: combine(self.squares, other.squares),
            stage: combine(self.stage, other.stage),
        }
    }

    /// [`ROOM`], as far as the device's buffers hold it.
    fn usual(limits: &Limits) -> Self {
        let most = usize::try_from(limits.max_buffer_bytes).unwrap_or(usize::MAX);
        ROOM.combined(ROOM, |bytes, _| bytes.min(most))
    }

    /// How many times `one` fits.
    fn times(self, one: Self) -> usize {
        let times = self.combined(one, |all, one| all.checked_div(one).unwrap_or(usize::MAX));
        times.matrices.min(times.squares).min(times.stage)
    }

    /// The room for what the cubes of the kernel for Hopper share. That kernel takes only matrices
    /// whose squares have more than 2 KiB.
    pub fn signal_bytes(self, limits: &Limits) -> usize {
        if limits.nvidia == Some(Nvidia::Hopper) {
            4 * signal_words(self.squares / 2048)
        } else {
            0
        }
    }

    pub fn bytes(self) -> u64 {
        2 * self.matrices as u64 + 4 * self.squares as u64 + self.stage as u64
    }
}

/// What is in the work memory at one time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Turn {
    pub tensors: usize,
    /// The matrices of each tensor. A stack that does not fit goes alone, in *slices* of this many.
    pub matrices: usize,
    /// How many of those are iterated at a time. It is fewer only if the least slice is too large
    /// for any buffer but the stage.
    pub iterated: usize,
}

/// The size of each of as few and as even shares of `count` as hold at most `most` each.
fn even_share(count: usize, most: usize) -> usize {
    count.div_ceil(count.div_ceil(most.max(1)))
}

impl Matrices {
    /// The room for `count` of one tensor's matrices.
    fn room_for(&self, count: usize) -> WorkRoom {
        let staged = if self.is_staged { self.tensor_stride(count) } else { 0 };
        let stage = WorkRoom { stage: staged.saturating_mul(4), ..WorkRoom::default() };
        self.runs.iter().fold(stage, |room, run| {
            let kind = run.kind;
            let bytes = |len: usize| len.saturating_mul(count * run.count * kind.element_bytes());
            let matrices = bytes(stride(kind.rows, kind.columns));
            let squares = bytes(stride(kind.short_side(), kind.short_side()));
            room.combined(WorkRoom { matrices, squares, stage: 0 }, usize::max)
        })
    }

    /// The fewest matrices that fill whole tiles. A slice begins at a tile, since a tile is updated
    /// as a whole.
    fn in_whole_tiles(&self) -> usize {
        TILE >> (self.rows * self.columns).trailing_zeros().min(TILE.trailing_zeros())
    }

    /// The turn of `tensors` such tensors in `room`.
    pub fn turn(&self, tensors: usize, room: WorkRoom) -> Turn {
        let whole = room.times(self.room_for(self.count));
        let least = self.in_whole_tiles();
        let matrices = if whole > 0 || least >= self.count {
            self.count
        } else {
            let sets = even_share(self.count.div_ceil(least), room.times(self.room_for(least)));
            self.count.min(sets * least)
        };
        let most = room.times(WorkRoom { stage: 0, ..self.room_for(1) });
        Turn { tensors: even_share(tensors, whole), matrices, iterated: even_share(matrices, most) }
    }

    /// The room that `turn` takes.
    fn room_of(&self, turn: Turn) -> WorkRoom {
        let stage = self.room_for(turn.matrices).stage;
        let one = WorkRoom { stage, ..self.room_for(turn.iterated) };
        one.combined(one, |bytes, _| turn.tensors * bytes)
    }

    /// The matrices of each slice, and the tiles of the tensor that they lie in.
    pub fn slices(&self, turn: Turn) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let len = self.rows * self.columns;
        pieces(self.count, turn.matrices).map(move |matrices| {
            let tiles = matrices.start * len / TILE..(matrices.end * len).div_ceil(TILE);
            (matrices, tiles)
        })
    }
}

/// Names the [`Matrices`] of a tensor in a [`WorkPlan`], with what the tensor's own passes must know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct MatricesId {
    index: usize,
    pub is_staged: bool,
    /// Whether the tensor's update goes to the work memory in f16.
    pub halves: bool,
}

/// All the matrices that an optimizer iterates, and the work memory for them.
#[derive(Clone, Debug, Default)]
pub(crate) struct WorkPlan {
    /// Each different [`Matrices`], and how many tensors have them.
    kinds: Vec<(Arc<Matrices>, usize)>,
    indices: HashMap<Arc<Matrices>, usize>,
    needed: WorkRoom,
    /// What is allocated.
    pub room: WorkRoom,
}

impl WorkPlan {
    /// Counts a tensor that has elements.
    pub fn add(&mut self, matrices: &Matrices, limits: &Limits) -> MatricesId {
        let index = self.indices.get(matrices).copied().unwrap_or(self.kinds.len());
        if index == self.kinds.len() {
            let shared = Arc::new(matrices.clone());
            self.indices.insert(shared.clone(), index);
            self.kinds.push((shared, 0));
        }
        self.kinds[index].1 += 1;
        let turn = matrices.turn(self.kinds[index].1, WorkRoom::usual(limits));
        self.needed = self.needed.combined(matrices.room_of(turn), usize::max);
        let halves = !matrices.is_staged && matrices.runs[0].kind.halves;
        MatricesId { index, is_staged: matrices.is_staged, halves }
    }

    pub fn matrices(&self, id: MatricesId) -> &Arc<Matrices> {
        &self.kinds[id.index].0
    }

    /// The room to allocate. A buffer that has become too small grows by at least half, so that
    /// tensors which are added one by one cause few allocations.
    pub fn wanted_room(&self, limits: &Limits) -> WorkRoom {
        let grown = self.room.combined(WorkRoom::usual(limits), |held, usual| {
            (held + held / 2).next_multiple_of(256).min(usual)
        });
        let grown = grown.combined(self.needed, usize::max);
        let lacking = self.needed.combined(self.room, usize::saturating_sub);
        let wanted = lacking.combined(grown, |lacking, grown| if lacking > 0 { grown } else { 0 });
        wanted.combined(self.room, usize::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::limits::tests::WITH_CORES;
    use crate::plan::rounds::Iteration;
    use crate::tensor::{Axes, MatrixLayout};

    fn matrices(shape: &[usize]) -> Matrices {
        let iteration = Iteration {
            steps: 5,
            has_schedule: false,
            outputs_last: false,
            matrix_instructions: true,
            diverges_in_f16: false,
            normuon: false,
        };
        let layout = MatrixLayout { axes: (shape.len() > 2).then_some(Axes::Stack), blocks: None };
        Matrices::of("w", shape, &layout, &iteration, &WITH_CORES).unwrap()
    }

    fn room_of(shape: &[usize], tensors: usize) -> WorkRoom {
        let mut plan = WorkPlan::default();
        for _ in 0..tensors {
            plan.add(&matrices(shape), &WITH_CORES);
        }
        plan.wanted_room(&WITH_CORES)
    }

    #[test]
    fn work_memory_is_bounded_unless_one_matrix_needs_more() {
        assert_eq!(room_of(&[2048, 8192], 1000), WorkRoom { stage: 0, ..ROOM });
        assert_eq!(matrices(&[2048, 8192]).turn(9, ROOM).tensors, 5);
        assert_eq!(room_of(&[16_384, 8192], 1000), matrices(&[16_384, 8192]).room_for(1));
    }

    #[test]
    fn a_large_stack_goes_in_slices_of_whole_tiles() {
        for shape in [[128, 768, 2048], [1000, 1000, 1000], [70_001, 33, 65]] {
            let stack = matrices(&shape);
            let room = room_of(&shape, 3);
            assert_eq!(room.combined(ROOM, usize::max), ROOM);
            let turn = stack.turn(3, room);
            assert!(room.times(stack.room_of(turn)) >= 1);
            let mut next = (0, 0);
            for (matrices, tiles) in stack.slices(turn) {
                assert_eq!((matrices.start, tiles.start), next);
                next = (matrices.end, tiles.end);
            }
            assert_eq!(next, (shape[0], shape.iter().product::<usize>().div_ceil(TILE)));
        }
    }

    #[test]
    fn a_stack_with_no_slices_needs_only_a_larger_stage() {
        let room = room_of(&[512, 1001, 1001], 1);
        assert_eq!(
            room.combined(ROOM, usize::max),
            WorkRoom { stage: 4 * 512 * 1001 * 1001, ..ROOM }
        );
    }

    #[test]
    fn matrices_that_are_added_one_by_one_cause_few_allocations() {
        let mut plan = WorkPlan::default();
        let mut allocations = 0;
        for _ in 0..500 {
            plan.add(&matrices(&[256, 256]), &WITH_CORES);
            let wanted = plan.wanted_room(&WITH_CORES);
            allocations += usize::from(wanted != plan.room);
            plan.room = wanted;
        }
        assert!(allocations <= 16, "{allocations} allocations");
        assert!(plan.room.bytes() <= room_of(&[256, 256], 500).bytes() * 3 / 2);
    }
}
