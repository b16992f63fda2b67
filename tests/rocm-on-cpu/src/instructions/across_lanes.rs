//! The vector instructions in which a lane's result depends on other lanes, or on its own number.

use std::array::from_fn;

use half::f16;

use super::{Action, on_registers};
use crate::module::Family;
use crate::syntax::{EXEC, Operand, Place};
use crate::wave::{Lanes, Wave};

/// `name` lacks its `v_`.
pub fn decode(name: &str, operands: &[Operand], family: Family) -> Option<Action> {
    let [target, a, b, c] = from_fn(|index| operands.get(index).copied().unwrap_or_default());
    let chosen_lane = move |wave: &Wave| wave.scalar::<u32>(&b) as usize % wave.lanes;
    match name {
        "readfirstlane_b32" => on_registers(move |wave| {
            let lane = wave.active_lanes().next().unwrap_or(0);
            wave.set_scalar(&target, wave.vectors[a.register()][lane]);
        }),
        "readlane_b32" => on_registers(move |wave| {
            wave.set_scalar(&target, wave.vectors[a.register()][chosen_lane(wave)]);
        }),
        "writelane_b32" => on_registers(move |wave| {
            let lane = chosen_lane(wave);
            wave.vectors[target.register()][lane] = wave.scalar(&a);
        }),
        "mbcnt_lo_u32_b32" => count_earlier_lanes([target, a, b], 0),
        "mbcnt_hi_u32_b32" => count_earlier_lanes([target, a, b], 32),
        "wmma_f32_16x16x16_f16" => matrix_product([target, a, b, c], family),
        _ => None,
    }
}

/// Adds the number of bits in `mask` that belong to earlier lanes. Its bit 0 is that of `first_lane`.
fn count_earlier_lanes([target, mask, addend]: [Operand; 3], first_lane: u32) -> Option<Action> {
    on_registers(move |wave| {
        let masks = wave.vector::<u32>(&mask);
        let addends = wave.vector::<u32>(&addend);
        let sums = from_fn(|lane| {
            let earlier = (((1u64 << lane) - 1) >> first_lane) as u32;
            addends[lane].wrapping_add((masks[lane] & earlier).count_ones())
        });
        wave.set_vector(&target, &sums);
    })
}

/// The rows of a product's first factor, or the columns of its second.
///
/// Lane `i` holds line `i`. On RDNA3, lane `16 + i` holds that line again. On RDNA4 a lane has half as
/// many registers, and lane `16 + i` holds the line's second half.
fn factor(wave: &Wave, operand: &Operand, family: Family) -> [[f32; 16]; 16] {
    let registers = &wave.vectors[operand.register()..][..operand.registers];
    if family == Family::Rdna3 {
        let is_twice = registers.iter().all(|lanes| lanes[..16] == lanes[16..32]);
        assert!(is_twice, "the halves of the wave hold different factors");
    }
    from_fn(|line| {
        from_fn(|term| {
            let word = term / 2;
            let bits = registers[word % registers.len()][line + 16 * (word / registers.len())];
            f16::from_bits((bits >> (16 * (term % 2))) as u16).to_f32()
        })
    })
}

/// `target = a * b + c` on matrices of 16 by 16, in a wave of 32. Each lane has 8 sums of one column.
fn matrix_product([target, a, b, c]: [Operand; 4], family: Family) -> Option<Action> {
    on_registers(move |wave| {
        assert_eq!(wave.mask(EXEC), u32::MAX.into(), "a matrix instruction needs every lane");
        let rows = factor(wave, &a, family);
        let columns = factor(wave, &b, family);
        let results: [Lanes<f32>; 8] = from_fn(|register| {
            let mut sums = match c.place {
                Place::Vector(first) => wave.vectors[first + register].map(f32::from_bits),
                _ => wave.vector(&c),
            };
            for (lane, sum) in sums[..32].iter_mut().enumerate() {
                let row = match family {
                    Family::Rdna4 => register + 8 * (lane / 16),
                    _ => 2 * register + lane / 16,
                };
                let terms = rows[row].iter().zip(columns[lane % 16]);
                *sum = terms.fold(*sum, |sum, (a, b)| a.mul_add(b, sum));
            }
            sums
        });
        for (register, sums) in (target.register()..).zip(results) {
            wave.vectors[register] = sums.map(f32::to_bits);
        }
    })
}
