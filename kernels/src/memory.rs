//! Loads and stores of one row, from one of several bound allocations.

use cubecl::prelude::*;

use crate::slots::{Slots, choose};
use crate::walk::{Span, Team, member};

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
            span: Span { start: span.start, end: span.end, aligned: span.aligned },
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
        // Not unrolled: the registers that this rare path would take cost the whole kernel occupancy.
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
