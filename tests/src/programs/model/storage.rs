//! What holding a number in fewer than 32 bits may do to it, as `docs/precision.md` has it.

use cubestep::{DType, MomentType};

use super::number::{MAX, Number, TINY};
use crate::programs::rules::Moment;

/// The numbers of a small float type.
#[derive(Clone, Copy)]
struct Grid {
    fraction_bits: i32,
    least_normal: f64,
    largest: f64,
}

const F16: Grid = Grid { fraction_bits: 10, least_normal: 1.0 / 16_384.0, largest: 65_504.0 };
const BF16: Grid =
    Grid { fraction_bits: 7, least_normal: TINY, largest: f32::from_bits(0x7f7f_0000) as f64 };
/// A split master with 8 more bits.
const BITS_24: Grid =
    Grid { fraction_bits: 15, least_normal: TINY, largest: f32::from_bits(0x7f7f_ff00) as f64 };
/// The 8-bit codes, and those of the first and second moments of a block whose numbers lie far apart.
const EIGHTHS: Grid =
    Grid { fraction_bits: 3, least_normal: TINY, largest: f32::from_bits(0x7f70_0000) as f64 };
const HALVES: Grid =
    Grid { fraction_bits: 1, least_normal: TINY, largest: f32::from_bits(0x7f40_0000) as f64 };
const POWERS: Grid =
    Grid { fraction_bits: 0, least_normal: TINY, largest: f32::from_bits(0x7f00_0000) as f64 };

impl Grid {
    /// The distance from `x` to the next number that is farther from 0.
    fn spacing(self, x: f64) -> f64 {
        let binade = f64::from_bits(x.abs().max(self.least_normal).to_bits() >> 52 << 52);
        binade / f64::from(1 << self.fraction_bits)
    }

    /// `number`, widened to the neighbours that stochastic rounding chooses between. It saturates.
    fn neighbours(self, number: Number) -> Number {
        if !number.is_finite() {
            return number;
        }
        let below = |x: f64| {
            let spacing = self.spacing(x);
            ((x / spacing).floor() * spacing).clamp(-self.largest, self.largest)
        };
        Number { low: below(number.low), high: -below(-number.high) }
    }
}

/// The numbers that `value` may be the nearest of a 16-bit type to.
pub fn rounding_to(dtype: DType, value: f32) -> Number {
    let grid = if dtype == DType::F16 { F16 } else { BF16 };
    let value = f64::from(value);
    Number { low: value - grid.spacing(value) / 2.0, high: value + grid.spacing(value) / 2.0 }
}

/// Widens new weights that have no master copy to what their type may hold of them.
pub fn round_weights(dtype: DType, weights: &mut [Number]) {
    let grid = match dtype {
        DType::F16 => F16,
        DType::Bf16 => BF16,
        _ => return,
    };
    weights.iter_mut().for_each(|weight| *weight = grid.neighbours(*weight));
}

/// Widens a master to what 24 bits may hold of it.
pub fn round_to_24_bits(master: &mut [Number]) {
    master.iter_mut().for_each(|number| *number = BITS_24.neighbours(*number));
}

/// Widens a tensor's new state to what `moments` may hold of it. A step codes a block's arrays `together`, and a
/// load codes each alone.
pub fn round_state(
    moments: MomentType,
    arrays: &[(&str, Moment)],
    state: &mut [Vec<Number>],
    together: bool,
) {
    match moments {
        MomentType::Bf16 => {
            state.iter_mut().flatten().for_each(|number| *number = BF16.neighbours(*number));
        }
        MomentType::Block8 => {
            let len = state.first().map_or(0, Vec::len);
            blocks(len).for_each(|block| round_block(&block, arrays, state, together));
        }
        _ => {}
    }
}

/// The elements of each block: four runs of four, 256 apart, within a burst of 1,024.
pub fn blocks(len: usize) -> impl Iterator<Item = Vec<usize>> {
    (0..len).step_by(4).filter(|first| first % 1024 < 256).map(move |first| {
        (0..16).map(|i| first + i / 4 * 256 + i % 4).filter(|&element| element < len).collect()
    })
}

/// The least and the most that the largest magnitude in `block` can be. An infinity counts as finite.
fn largest(block: &[usize], array: &[Number]) -> Number {
    let of = |size: fn(Number) -> f64| block.iter().map(|&i| size(array[i])).fold(0.0, f64::max);
    Number { low: of(Number::least).min(MAX), high: of(Number::most).min(MAX) }
}

fn round_block(
    block: &[usize],
    arrays: &[(&str, Moment)],
    state: &mut [Vec<Number>],
    together: bool,
) {
    // A gradient that is not finite spoils its block. One whose square overflows must not.
    let spoils = |moment, number: Number| match moment {
        Moment::Second => number.low.is_nan(),
        _ => !number.is_finite(),
    };
    let mut each = arrays.iter().zip(&*state);
    if each.any(|((_, moment), array)| block.iter().any(|&i| spoils(*moment, array[i]))) {
        for array in state {
            block.iter().for_each(|&i| array[i] = Number::ANY);
        }
        return;
    }

    // A block is held on the coarse grid once its second moments span about 2^35.
    let mut may_be_wide = false;
    let mut must_be_wide = false;
    for (_, array) in
        arrays.iter().zip(&*state).filter(|((_, moment), _)| *moment == Moment::Second)
    {
        let largest = largest(block, array);
        for number in block.iter().map(|&i| array[i]) {
            // A zero counts only beside a spike.
            let counts = number.high > 0.0 || largest.high >= 1024.0;
            may_be_wide |= counts && number.low < largest.high * 2f64.powi(-33);
            let counts = number.low > 2.0 * TINY || largest.low >= 1024.0;
            must_be_wide |= counts && number.high < largest.low * 2f64.powi(-37);
        }
    }
    // A first moment may be dropped where its second moment has overflowed.
    let second = arrays.iter().position(|(_, moment)| *moment == Moment::Second);
    let dropped: Vec<_> =
        block.iter().filter(|&&i| second.is_some_and(|at| !state[at][i].is_finite())).collect();

    for ((_, moment), array) in arrays.iter().zip(state) {
        let grid = match (moment, may_be_wide) {
            (_, false) => EIGHTHS,
            (Moment::Second, true) => POWERS,
            (_, true) => HALVES,
        };
        let binades = match (moment, must_be_wide) {
            (Moment::Second, false) => 30,
            (Moment::Second, true) => 200,
            (_, true) if together => 46,
            _ => 14,
        };
        let bottom = (largest(block, array).high * 2f64.powi(-binades)).max(4.0 * TINY);
        for &i in block {
            let number = array[i];
            let held = grid.neighbours(array[i]);
            array[i] = match moment {
                _ if !number.is_finite() || dropped.contains(&&i) => Number::ANY,
                // The top of the range saturates lower for powers of two than for eighths.
                _ if number.most() > POWERS.largest => held
                    .including(EIGHTHS.neighbours(number).low)
                    .including(EIGHTHS.neighbours(number).high),
                _ if number.least() >= bottom => held,
                Moment::Second => held.including(bottom),
                _ => held.including(0.0),
            };
        }
    }
}
