//! Which elements of a burst a unit holds.

use cubecl::prelude::*;

use crate::tile::walk::{Burst, Span};

/// One unit's vectors in one burst of a segment.
#[derive(CubeType, Clone, Copy)]
pub struct UnitRows {
    pub span: Span,
    /// The burst's first position.
    pub first: usize,
    pub unit: usize,
    #[cube(comptime)]
    pub burst: Burst,
    /// Whether [`Span::is_whole`] holds for the burst.
    #[cube(comptime)]
    pub whole: bool,
}

#[cube]
impl UnitRows {
    pub fn new(
        span: &Span,
        first: usize,
        unit: usize,
        #[comptime] burst: Burst,
        #[comptime] whole: bool,
    ) -> UnitRows {
        let span = Span { start: span.start, end: span.end, aligned: span.aligned };
        UnitRows { span, first, unit, burst, whole }
    }

    /// The position of a lane that is moved as a scalar, where `index` counts the lanes of all rows. If all
    /// arrays are f32, neighbouring units take neighbouring elements, so that each instruction still covers
    /// whole cache lines.
    pub fn position(&self, #[comptime] lanes: usize, index: usize) -> usize {
        let units = comptime!(self.burst.units);
        if comptime!(self.burst.team.narrow) {
            self.first + (index / lanes * units + self.unit) * lanes + index % lanes
        } else {
            self.first + index * units + self.unit
        }
    }

    /// The index in the segment of the element that lane number `index` holds. A lane outside the span gets the
    /// nearest element.
    pub fn element(&self, #[comptime] lanes: usize, index: usize) -> usize {
        let units = comptime!(self.burst.units);
        let start = self.span.start;
        if comptime!(self.whole && self.burst.team.adjacent_lanes()) {
            self.first + (index / lanes * units + self.unit) * lanes + index % lanes - start
        } else {
            clamp(self.position(lanes, index), start, self.span.end - 1) - start
        }
    }

    /// Whether this unit has lane number `index`, and it lies before the span's end.
    pub fn reaches(&self, #[comptime] lanes: usize, index: usize) -> bool {
        index < comptime!(self.burst.rows * lanes) && self.position(lanes, index) < self.span.end
    }

    fn holds(&self, position: usize) -> bool {
        position >= self.span.start && position < self.span.end
    }

    /// `value`, with `padding` in the lanes of row number `row` that lie outside the span.
    pub fn masked<N: Size>(
        &self,
        #[comptime] row: usize,
        value: Vector<f32, N>,
        padding: f32,
    ) -> Vector<f32, N> {
        let lanes = N::value();
        let mut masked = value;
        #[unroll]
        for lane in 0..comptime!(if self.whole { 0 } else { lanes }) {
            let inside = self.holds(self.position(lanes, row * lanes + lane));
            masked.insert(lane, select(inside, value.extract(lane), padding));
        }
        masked
    }
}
