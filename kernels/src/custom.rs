//! The arguments of users' own kernels: cubestep's buffers and views, with every access checked.

use cubecl::prelude::*;

/// Where the elements of a buffer or a view lie in their allocation.
#[derive(CubeType, CubeLaunch)]
pub struct Positions {
    offset: usize,
    len: usize,
    /// The axes, innermost first. A buffer has none.
    extents: Sequence<usize>,
    strides: Sequence<usize>,
}

#[cube]
impl Positions {
    fn of(&self, index: usize) -> usize {
        let mut position = self.offset;
        let mut rest = index;
        #[unroll]
        for axis in 0..self.extents.len() {
            position += rest % self.extents[axis] * self.strides[axis];
            rest /= self.extents[axis];
        }
        if comptime!(self.extents.len() == 0) { position + rest } else { position }
    }
}

/// A buffer or a view that a kernel reads. Indices count its elements in logical, row-major order.
#[derive(CubeType, CubeLaunch)]
pub struct Input<E: CubePrimitive> {
    data: Box<[E]>,
    positions: Positions,
}

#[cube]
impl<E: Numeric> Input<E> {
    /// The number of elements.
    pub fn count(&self) -> usize {
        self.positions.len
    }

    /// Element `index`, or 0 past the end.
    pub fn read(&self, index: usize) -> E {
        read::<E>(&self.data, &self.positions, index)
    }
}

/// A buffer or a view that a kernel writes, and may read. Indices count its elements in logical, row-major order.
#[derive(CubeType, CubeLaunch)]
pub struct Output<E: CubePrimitive> {
    data: Box<[E]>,
    positions: Positions,
}

#[cube]
impl<E: Numeric> Output<E> {
    /// The number of elements.
    pub fn count(&self) -> usize {
        self.positions.len
    }

    /// Element `index`, or 0 past the end.
    pub fn read(&self, index: usize) -> E {
        read::<E>(&self.data, &self.positions, index)
    }

    /// Sets element `index`. Past the end, it does nothing.
    pub fn write(&mut self, index: usize, value: E) {
        if index < self.positions.len {
            self.data[self.positions.of(index)] = value;
        }
    }
}

/// A buffer or a view that many units can add to at once.
#[derive(CubeType, CubeLaunch)]
pub struct Sums<E: Numeric> {
    data: Box<[Atomic<E>]>,
    positions: Positions,
}

#[cube]
impl<E: Numeric> Sums<E> {
    /// Adds `value` to element `index`, atomically. Past the end, it does nothing.
    pub fn add(&mut self, index: usize, value: E) {
        if index < self.positions.len {
            self.data[self.positions.of(index)].fetch_add(value);
        }
    }
}

#[cube]
fn read<E: Numeric>(data: &[E], positions: &Positions, index: usize) -> E {
    let mut value = E::from_int(0);
    if index < positions.len {
        value = data[positions.of(index)];
    }
    value
}
