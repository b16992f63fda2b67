//! Loads and stores of one row, from one of several bound allocations.

use cubecl::prelude::*;

use crate::walk::{Span, Team, member};

/// The allocations that an array's segments lie in. There is no pointer table in CubeCL, so each is
/// a binding of its own.
pub type Slots<E> = Sequence<Box<[E]>>;

/// Where a segment lies in one array.
#[derive(CubeType, CubeLaunch, Clone, Copy)]
pub struct Place {
    /// Which of the [`Slots`].
    pub slot: u32,
    /// The index of the span's position 0.
    pub origin: usize,
}

/// One row of a segment.
#[derive(CubeType, Clone, Copy)]
pub struct Row {
    pub span: Span,
    /// The row's first position.
    pub first: usize,
    #[cube(comptime)]
    pub team: Team,
    /// Whether [`Span::is_whole`] holds for the row.
    #[cube(comptime)]
    pub whole: bool,
}

#[cube]
impl Row {
    pub fn new(span: &Span, first: usize, #[comptime] team: Team, #[comptime] whole: bool) -> Row {
        Row {
            span: Span {
                start: span.start,
                end: span.end,
                aligned: span.aligned,
            },
            first,
            team,
            whole,
        }
    }

    /// The position of a lane that is moved as a scalar. Neighbouring units take neighbouring
    /// elements, so that each instruction still covers whole cache lines.
    fn position(&self, lane: usize) -> usize {
        self.first + member(self.team) + lane * comptime!(self.team.units)
    }

    fn holds(&self, position: usize) -> bool {
        position >= self.span.start && position < self.span.end
    }
}

/// Whether to unroll the loop over a partial row's lanes. Each copy repeats the choice of a slot.
fn unrolled(lanes: usize, slots: usize) -> bool {
    lanes * slots <= 8
}

/// This unit's vector of `row`. Lanes outside the span are 0.
#[cube]
pub fn load<E: Numeric, N: Size>(slots: &Slots<E>, at: &Place, row: &Row) -> Vector<E, N> {
    let mut value = Vector::<E, N>::zeroed();
    let lanes = N::value();
    let count = slots.len();
    if comptime!(row.whole && row.team.vector_access) {
        let index = (at.origin + row.first) / lanes + member(row.team);
        choose(at.slot, count, |slot| {
            value = slots.index(slot).as_vectorized().with_vector_size::<N>()[index];
        });
    } else if comptime!(row.whole) {
        choose(at.slot, count, |slot| {
            #[unroll]
            for lane in 0..lanes {
                value.insert(lane, slots.index(slot)[at.origin + row.position(lane)]);
            }
        });
    } else {
        #[unroll(unrolled(lanes, count))]
        for lane in 0..lanes {
            let position = row.position(lane);
            if row.holds(position) {
                let mut scalar = E::from_int(0);
                choose(at.slot, count, |slot| {
                    scalar = slots.index(slot)[at.origin + position];
                });
                value.insert_dynamic(lane, scalar);
            }
        }
    }
    value
}

/// Writes this unit's vector of `row`. Memory outside the span is not touched.
#[cube]
pub fn store<E: Numeric, N: Size>(
    slots: &mut Slots<E>,
    at: &Place,
    row: &Row,
    value: Vector<E, N>,
) {
    let lanes = N::value();
    let count = slots.len();
    if comptime!(row.whole && row.team.vector_access) {
        let index = (at.origin + row.first) / lanes + member(row.team);
        choose(at.slot, count, |slot| {
            let scalars = slots.index_mut(slot).as_vectorized_mut();
            scalars.with_vector_size_mut::<N>()[index] = value;
        });
    } else if comptime!(row.whole) {
        choose(at.slot, count, |slot| {
            #[unroll]
            for lane in 0..lanes {
                slots.index_mut(slot)[at.origin + row.position(lane)] = value.extract(lane);
            }
        });
    } else {
        #[unroll(unrolled(lanes, count))]
        for lane in 0..lanes {
            let position = row.position(lane);
            if row.holds(position) {
                let scalar = value.extract_dynamic(lane);
                choose(at.slot, count, |slot| {
                    slots.index_mut(slot)[at.origin + position] = scalar;
                });
            }
        }
    }
}

/// Runs `body` with the run-time `slot` as a compile-time constant below `count`.
fn choose(slot: u32, _count: usize, mut body: impl FnMut(usize)) {
    body(slot as usize);
}

/// [`choose`] in a kernel: one `switch`, which `match` cannot write for a varying number of arms.
mod choose {
    use cubecl::prelude::*;

    pub fn expand(
        scope: &Scope,
        slot: NativeExpand<u32>,
        count: usize,
        mut body: impl FnMut(&Scope, NativeExpand<usize>),
    ) {
        match slot.constant() {
            _ if count == 1 => body(scope, 0usize.into()),
            Some(slot) => body(scope, slot.as_usize().into()),
            None => {
                let mut switch = switch_expand(scope, slot, |scope| body(scope, 0usize.into()));
                for arm in 1..count {
                    switch = switch.case(scope, arm as u32, |scope| body(scope, arm.into()));
                }
                switch.finish(scope);
            }
        }
    }
}
