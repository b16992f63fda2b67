//! The last phase of a step: any rule, on any number formats, over segments cut into tiles.
//!
//! Weights and state are read and written once, and the gradient is read once. In f32 that is 12 bytes
//! an element, and 8 more for each state array. One segment comes in the launch's own arguments. Many
//! come in a [table]. Both run [`update_tile()`], or on the CPU [`update_wide()`] if an array is narrow.

use cubecl::prelude::*;

use crate::number::noise::Noise;
use crate::rules::Update;
use crate::step::average::{Averaging, seed_of};
use crate::step::layout::factor;
use crate::step::update_tile::{Factors, Formats, Origins, update_tile};
use crate::step::update_wide::update_wide;
use crate::tile::lines::{LineKind, Lines};
use crate::tile::memory::Origin;
use crate::tile::table::{self, Segment, field, word};
use crate::tile::walk::{Span, TILE, Team, team_jobs};
use crate::tile::words::Words;

/// One f32 in device memory, or none.
#[derive(CubeType, CubeLaunch)]
pub struct Cell {
    /// The allocation that holds the f32, if there is one.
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

#[cube]
fn update_in_shape<U: Update, N: Size>(
    weights: &mut Words,
    state: &mut Words,
    extras: &mut Words,
    grads: &Words,
    at: &Origins,
    factors: &Factors,
    noise: &Noise,
    tile: usize,
    of_tensor: usize,
    #[comptime] formats: Formats,
    #[comptime] team: Team,
) {
    if comptime!(team.goes_wide()) {
        update_wide::<U>(
            weights, state, extras, grads, at, factors, noise, tile, of_tensor, formats, team,
        );
    } else {
        update_tile::<U, N>(
            weights, state, extras, grads, at, factors, noise, tile, of_tensor, formats, team,
        );
    }
}

/// Updates one segment, whose weights and state are f32. If they are bound, `lr` replaces `factors.lr`, and
/// `grad_scale` multiplies `factors.grad_scale`. No word of `extras` is used.
///
/// On the CPU, `on_host` may have the addresses of the weights, the gradient and the state, which are then not bound.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn update_one<U: Update, N: Size>(
    weights: &mut Words,
    state: &mut Words,
    extras: &mut Words,
    grad: &Words,
    on_host: &Sequence<u64>,
    lr: &Cell,
    grad_scale: &Cell,
    at: &Origins,
    factors: &Factors,
    tiles: usize,
    #[comptime] formats: Formats,
    #[comptime] team: Team,
) {
    let mut weights = weights.and_at(on_host, comptime!(0usize..1));
    let grad = grad.and_at(on_host, comptime!(1usize..2));
    let mut state = state.and_at(on_host, comptime!(2usize..usize::MAX));
    let (first, end) = team_jobs(tiles, team);
    for tile in first..end {
        let factors = Factors {
            grad_scale: factors.grad_scale * grad_scale.value_or(1.0),
            second_scale: 1.0f32,
            lr: lr.value_or(factors.lr),
            average: Averaging::none(),
            k: factors.k.clone(),
        };
        let unused = Noise::new(0, 0, 0);
        update_in_shape::<U, N>(
            &mut weights,
            &mut state,
            extras,
            &grad,
            at,
            &factors,
            &unused,
            tile,
            tile,
            formats,
            team,
        );
    }
}

/// What the third phase wrote for `part`: its step's number or 0, and its factors.
#[cube]
pub(super) fn factors_of(
    words: &[u32],
    part: usize,
    #[comptime] coefficients: usize,
) -> (u32, Factors) {
    let own = part * (factor::COUNT + coefficients);
    let mut k = Sequence::<f32>::new();
    #[unroll]
    for i in 0..coefficients {
        k.push(f32::reinterpret(words[own + factor::COUNT + i]));
    }
    let factors = Factors {
        grad_scale: f32::reinterpret(words[own + factor::GRAD_SCALE]),
        second_scale: f32::reinterpret(words[own + factor::SECOND_SCALE]),
        lr: f32::reinterpret(words[own + factor::LR]),
        average: Averaging::of(words, own),
        k,
    };
    (words[own + factor::STEP], factors)
}

/// What a launch over a table reads and writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Route {
    /// From the gradients to the weights.
    Direct,
    /// The same, for a rule that also reads the state of the tensor's lines.
    WithLines(LineKind),
    /// From the gradients to the work memory, which is bound in place of the weights.
    IntoWork,
    /// From the work memory, which is bound in place of the gradients, to the weights.
    FromWork,
}

impl Route {
    fn lines(self) -> Option<LineKind> {
        if let Self::WithLines(kind) = self { Some(kind) } else { None }
    }
}

/// `origin`, or the segment's origin in the work memory. That memory begins with the first tile of the
/// pass, so if tiles are skipped, the origin wraps round below 0.
#[cube]
fn origin_on(
    origin: &Origin,
    words: &[u32],
    segment: &Segment,
    #[comptime] is_work: bool,
) -> Origin {
    if comptime!(is_work) {
        let index = word(words, segment.record + field::WORK_ORIGIN) - segment.tiles_skipped * TILE;
        Origin { slot: 0u32, index }
    } else {
        Origin { slot: origin.slot, index: origin.index }
    }
}

/// Where `segment` lies, in a launch with `arrays` state arrays.
#[cube]
pub(super) fn origins_of(
    segment: &Segment,
    words: &[u32],
    #[comptime] arrays: usize,
    #[comptime] route: Route,
) -> Origins {
    let mut state = Sequence::<usize>::new();
    let mut lines = Sequence::<Lines>::new();
    #[unroll]
    for _ in 0..arrays {
        state.push(segment.state);
    }
    if comptime!(route.lines().is_some()) {
        lines.push(Lines::of(words, segment.record, comptime!(route.lines().unwrap_or_default())));
    }
    Origins {
        span: Span {
            start: segment.span.start,
            end: segment.span.end,
            aligned: segment.span.aligned,
        },
        weights: origin_on(&segment.weights, words, segment, comptime!(route == Route::IntoWork)),
        grad: origin_on(&segment.grad, words, segment, comptime!(route == Route::FromWork)),
        state,
        master: segment.master,
        average: segment.average,
        lines,
    }
}

/// `factors`, for a gradient that has been scaled already.
#[cube]
fn unscaled(factors: &Factors) -> Factors {
    Factors {
        grad_scale: 1.0f32,
        second_scale: 1.0f32,
        lr: factors.lr,
        average: factors.average.seeded(factors.average.seed),
        k: factors.k.clone(),
    }
}

/// Updates the segments of a table. `all_factors` has the factors of each part, with `coefficients`
/// coefficients among them.
///
/// CubeCL reports a kernel's failure only on the buffers that the kernel may write. A launch that binds no such buffer
/// must give `witness` a slot.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn update_many<U: Update, N: Size>(
    weights: &mut Words,
    state: &mut Words,
    extras: &mut Words,
    witness: &mut Words,
    grads: &Words,
    all_factors: &[u32],
    words: &[u32],
    tiles: &table::Tiles,
    stretch: &table::Stretch,
    #[comptime] coefficients: usize,
    #[comptime] formats: Formats,
    #[comptime] route: Route,
    #[comptime] team: Team,
) {
    let witnesses = witness.count();
    if comptime!(witnesses > 0) {
        // No launch has so many tiles, but the compiler cannot know that.
        if tiles.count == u32::MAX as usize {
            witness.set_word(0, 0, 0);
        }
    }
    let arrays = state.count();
    let (first, end) = team_jobs(tiles.count, team);
    for job in first..end {
        let segment = Segment::in_stretch(words, tiles, stretch, job);
        let (step, given) = factors_of(all_factors, segment.part, coefficients);
        let factors = if comptime!(route == Route::FromWork) { unscaled(&given) } else { given };
        let at = origins_of(&segment, words, arrays, route);
        if step != 0 {
            let noise = Noise::new(segment.key_low, segment.key_high, step);
            let factors = Factors {
                grad_scale: factors.grad_scale,
                second_scale: factors.second_scale,
                lr: factors.lr,
                average: factors.average.seeded(seed_of(&noise, segment.tiles_before)),
                k: factors.k.clone(),
            };
            let mut weights = weights.for_slot(at.weights.slot, words);
            let grads = grads.for_slot(at.grad.slot, words);
            let tile = segment.tile;
            let of_tensor = segment.tiles_before + segment.tile;
            update_in_shape::<U, N>(
                &mut weights,
                state,
                extras,
                &grads,
                &at,
                &factors,
                &noise,
                tile,
                of_tensor,
                formats,
                team,
            );
        }
    }
}
