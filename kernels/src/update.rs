//! The update kernel: any rule, on any number formats, over segments cut into tiles.
//!
//! Weights and state are read and written once, and the gradient is read once. In f32 that is 12 bytes
//! an element, and 8 more for each state array. One segment comes in the launch's own arguments. Many
//! come in a [table]. Both run [`update_tile()`].

use cubecl::prelude::*;

use crate::control::plan_of_part;
use crate::noise::Noise;
use crate::rule::Update;
use crate::table::{self, Segment};
use crate::tile::{Factors, Formats, Places, update_tile};
use crate::walk::{Team, share};
use crate::words::Words;

/// One f32 in device memory, or none.
#[derive(CubeType, CubeLaunch)]
pub struct Cell {
    /// No allocation, or one.
    pub data: Words,
    pub index: usize,
}

#[cube]
impl Cell {
    fn value_or(&self, otherwise: f32) -> f32 {
        let count = self.data.count();
        if comptime!(count == 0) {
            otherwise
        } else {
            f32::reinterpret(self.data.word(0, self.index))
        }
    }
}

/// Updates one segment, whose weights and state are f32. `lr` replaces the one in `factors`, and
/// `grad_scale` multiplies it.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn update_one<U: Update, N: Size>(
    weights: &mut Words,
    state: &mut Words,
    grad: &Words,
    lr: &Cell,
    grad_scale: &Cell,
    at: &Places,
    factors: &Factors,
    tiles: usize,
    #[comptime] formats: Formats,
    #[comptime] team: Team,
) {
    let (first, end) = share(tiles, team);
    for tile in first..end {
        let factors = Factors {
            grad_scale: factors.grad_scale * grad_scale.value_or(1.0),
            lr: lr.value_or(factors.lr),
            k: factors.k.clone(),
        };
        let unused = Noise::new(0, 0, 0);
        update_tile::<U, N>(weights, state, grad, at, &factors, &unused, tile, tile, formats, team);
    }
}

/// Updates the segments of a table. `plans` is what [`advance`](crate::control::advance()) wrote,
/// with `coefficients` of them for each part.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn update_many<U: Update, N: Size>(
    weights: &mut Words,
    state: &mut Words,
    grads: &Words,
    plans: &[u32],
    words: &[u32],
    tiles: &table::Tiles,
    #[comptime] coefficients: usize,
    #[comptime] formats: Formats,
    #[comptime] team: Team,
) {
    let arrays = state.count();
    let (first, end) = share(tiles.count, team);
    for job in first..end {
        let segment = Segment::of_tile(words, tiles, job);
        let (step, factors) = plan_of_part(plans, segment.part, coefficients);
        let mut origins = Sequence::<usize>::new();
        #[unroll]
        for array in 0..arrays {
            let is_master = comptime!(formats.master && array + 1 == arrays);
            origins.push(if comptime!(is_master) { segment.master } else { segment.state });
        }
        let at = Places {
            span: segment.span,
            weights: segment.weights,
            grad: segment.grad,
            state: origins,
        };
        if step != 0 {
            let noise = Noise::new(segment.key_low, segment.key_high, step);
            let (tile, of_tensor) = (segment.tile, segment.tiles_before + segment.tile);
            update_tile::<U, N>(
                weights, state, grads, &at, &factors, &noise, tile, of_tensor, formats, team,
            );
        }
    }
}
