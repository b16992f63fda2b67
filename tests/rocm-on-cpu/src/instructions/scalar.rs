//! The scalar unit's arithmetic. Its instructions have a target and up to two sources, and differ in
//! what they do to the condition code.

use super::numbers::{Relation, bit_field, bit_mask, max, min};
use super::{Action, on_registers};
use crate::syntax::{EXEC, NULL, Operand, Place};
use crate::value::Value;

/// `compute` takes both sources and the condition code. A source that is left out is zero.
fn general<A: Value, B: Value, R: Value>(
    operands: &[Operand],
    compute: impl Fn(A, B, &mut bool) -> R + Send + Sync + 'static,
) -> Option<Action> {
    let [target, a, b] = [0, 1, 2].map(|index| operands.get(index).copied().unwrap_or_default());
    on_registers(move |wave| {
        let result = compute(wave.scalar(&a), wave.scalar(&b), &mut wave.condition);
        wave.set_scalar(&target, result);
    })
}

/// It leaves the condition code.
fn unary<A: Value, R: Value>(operands: &[Operand], compute: fn(A) -> R) -> Option<Action> {
    general(operands, move |a, _: u32, _| compute(a))
}

/// It leaves the condition code.
fn binary<A: Value, R: Value>(operands: &[Operand], compute: fn(A, A) -> R) -> Option<Action> {
    general(operands, move |a, b, _| compute(a, b))
}

/// `compute` gets the condition code, and returns the new code with its result.
fn flagged<A: Value>(
    operands: &[Operand],
    compute: impl Fn(A, A, bool) -> (A, bool) + Send + Sync + 'static,
) -> Option<Action> {
    general(operands, move |a, b, condition| {
        let (result, flag) = compute(a, b, *condition);
        *condition = flag;
        result
    })
}

/// The condition code becomes whether the result is not zero.
fn tested<A: Value, B: Value, R: Value>(
    operands: &[Operand],
    compute: impl Fn(A, B) -> R + Send + Sync + 'static,
) -> Option<Action> {
    general(operands, move |a, b, condition| {
        let result = compute(a, b);
        *condition = result.bits() != 0;
        result
    })
}

/// It has no target, and sets only the condition code.
fn test<A: Value>(
    sources: &[Operand],
    holds: impl Fn(A, A) -> bool + Send + Sync + 'static,
) -> Option<Action> {
    let operands = [Operand::at(Place::Scalar(NULL)), sources[0], sources[1]];
    flagged(&operands, move |a, b, _| (a, holds(a, b)))
}

fn compare(relation: &str, type_name: &str, sources: &[Operand]) -> Option<Action> {
    let relation = Relation::named(relation)?;
    match type_name {
        "u32" => test(sources, move |a: u32, b| relation.holds(a, b)),
        "i32" => test(sources, move |a: i32, b| relation.holds(a, b)),
        "u64" => test(sources, move |a: u64, b| relation.holds(a, b)),
        "f32" => test(sources, move |a: f32, b| relation.holds(a, b)),
        _ => None,
    }
}

fn bitwise(name: &str) -> Option<fn(u64, u64) -> u64> {
    Some(match name {
        "and" => |a, b| a & b,
        "or" => |a, b| a | b,
        "xor" => |a, b| a ^ b,
        "nand" => |a, b| !(a & b),
        "nor" => |a, b| !(a | b),
        "xnor" => |a, b| !(a ^ b),
        "andn2" | "and_not1" => |a, b| a & !b,
        "orn2" | "or_not1" => |a, b| a | !b,
        "not" => |a, _| !a,
        _ => return None,
    })
}

/// Combines a source with the mask of the active lanes, and keeps the old mask in the target.
fn save_active_lanes(operands: &[Operand], combine: fn(u64, u64) -> u64) -> Option<Action> {
    let target = operands[0].register();
    let source = operands[1];
    on_registers(move |wave| {
        let active = wave.mask(EXEC);
        wave.set_mask(EXEC, combine(wave.scalar(&source), active));
        wave.set_mask(target, active);
        wave.condition = wave.mask(EXEC) != 0;
    })
}

fn multiply_add(target: Operand, [a, b, c]: [Operand; 3]) -> Option<Action> {
    on_registers(move |wave| {
        let result = f32::mul_add(wave.scalar(&a), wave.scalar(&b), wave.scalar(&c));
        wave.set_scalar(&target, result);
    })
}

/// `name` lacks its `s_`.
pub fn decode(name: &str, operands: &[Operand]) -> Option<Action> {
    let (stem, type_name) = name.rsplit_once('_')?;
    let first = *operands.first()?;
    // The forms with a `k` have a constant of 16 bits.
    let short = || match operands[1].place {
        Place::Literal(bits) if type_name == "i32" => {
            Operand::at(Place::Integer((bits as i16).into()))
        }
        _ => operands[1],
    };
    if let Some(combine) = bitwise(stem) {
        return match type_name {
            "b64" => tested(operands, combine),
            _ => tested(operands, move |a: u32, b: u32| combine(a.into(), b.into()) as u32),
        };
    }
    if let Some(combine) = stem.strip_suffix("_saveexec").and_then(bitwise) {
        return save_active_lanes(operands, combine);
    }
    if let Some(relation) = stem.strip_prefix("cmp_") {
        return compare(relation, type_name, operands);
    }
    if let Some(relation) = stem.strip_prefix("cmpk_") {
        return compare(relation, type_name, &[first, short()]);
    }
    match name {
        "movk_i32" => arithmetic("mov_b32", &[first, short()]),
        "addk_i32" | "addk_co_i32" => arithmetic("add_i32", &[first, first, short()]),
        "mulk_i32" => arithmetic("mul_i32", &[first, first, short()]),
        "bitset0_b32" => binary(&[first, first, operands[1]], |a, bit| a & !bit_mask(1, bit)),
        "bitset1_b32" => binary(&[first, first, operands[1]], |a, bit| a | bit_mask(1, bit)),
        "bitcmp0_b32" => test(operands, |a, bit| a & bit_mask(1, bit) == 0),
        "bitcmp1_b32" => test(operands, |a, bit| a & bit_mask(1, bit) != 0),
        "fmac_f32" => multiply_add(first, [operands[1], operands[2], first]),
        "fmaak_f32" | "fmamk_f32" => multiply_add(first, [operands[1], operands[2], operands[3]]),
        // RDNA4 has other names for the additions with a carry.
        _ => arithmetic(&name.replace("_co_ci_", "c_").replace("_co_", "_"), operands),
    }
}

fn arithmetic(name: &str, operands: &[Operand]) -> Option<Action> {
    // The second source of `bfe` has the field's offset in its low bits, and its width from bit 16 on.
    let width_of = |field: u32| (field >> 16) & 127;
    match name {
        "mov_b32" => unary(operands, |a: u32| a),
        "mov_b64" => unary(operands, |a: u64| a),
        "cselect_b32" => general(operands, |a: u32, b, first| if *first { a } else { b }),
        "cselect_b64" => general(operands, |a: u64, b, first| if *first { a } else { b }),

        "add_u32" => flagged(operands, |a: u32, b, _| a.overflowing_add(b)),
        "sub_u32" => flagged(operands, |a: u32, b, _| a.overflowing_sub(b)),
        "add_i32" => flagged(operands, |a: i32, b, _| a.overflowing_add(b)),
        "sub_i32" => flagged(operands, |a: i32, b, _| a.overflowing_sub(b)),
        "addc_u32" => flagged(operands, u32::carrying_add),
        "subb_u32" | "subc_u32" => flagged(operands, u32::borrowing_sub),
        "add_nc_u64" => binary(operands, u64::wrapping_add),
        "sub_nc_u64" => binary(operands, u64::wrapping_sub),
        "mul_u64" => binary(operands, u64::wrapping_mul),
        "mul_i32" => binary(operands, u32::wrapping_mul),
        "mul_hi_u32" => binary(operands, |a: u32, b| a.carrying_mul(b, 0).1),
        "min_u32" => flagged(operands, |a: u32, b, _| (a.min(b), a < b)),
        "max_u32" => flagged(operands, |a: u32, b, _| (a.max(b), a >= b)),

        "lshl_b32" => tested(operands, u32::wrapping_shl),
        "lshl_b64" => tested(operands, u64::wrapping_shl),
        "lshr_b32" => tested(operands, u32::wrapping_shr),
        "lshr_b64" => tested(operands, u64::wrapping_shr),
        "ashr_i32" => tested(operands, i32::wrapping_shr),
        "lshl1_add_u32" | "lshl2_add_u32" | "lshl3_add_u32" | "lshl4_add_u32" => {
            let shift: u32 = name[4..5].parse().ok()?;
            flagged(operands, move |a: u32, b, _| {
                let sum = (u64::from(a) << shift) + u64::from(b);
                (sum as u32, sum >> 32 != 0)
            })
        }
        "bfe_u32" => tested(operands, move |a: u32, field: u32| {
            bit_field(a.into(), field & 31, width_of(field), false) as u32
        }),
        "brev_b32" => unary(operands, u32::reverse_bits),
        "bcnt1_i32_b32" => tested(operands, |a: u32, _: u32| a.count_ones()),
        "bcnt1_i32_b64" => tested(operands, |a: u64, _: u32| a.count_ones()),

        // Only RDNA4 has floats in its scalar unit.
        "add_f32" => binary(operands, |a: f32, b| a + b),
        "sub_f32" => binary(operands, |a: f32, b| a - b),
        "mul_f32" => binary(operands, |a: f32, b| a * b),
        "min_num_f32" => binary(operands, min),
        "max_num_f32" => binary(operands, max),
        "trunc_f32" => unary(operands, f32::trunc),
        "cvt_f32_u32" => unary(operands, |a: u32| a as f32),
        "cvt_u32_f32" => unary(operands, |a: f32| a as u32),
        _ => None,
    }
}
