//! The vector instructions in which each lane works alone.

use std::array::from_fn;

use half::f16;

use super::numbers::{
    Relation, bit_field, bit_mask, class, div_fixup, div_fmas, div_scale, max, min, permute,
    roughly,
};
use super::{Action, on_registers};
use crate::syntax::{Operand, Place, VCC};
use crate::value::Value;
use crate::wave::{Lanes, Wave};

/// What an instruction writes: a value, or a value and a carry.
trait Output: Copy + 'static {
    /// How many of the first operands are targets.
    const TARGETS: usize;

    fn write(wave: &mut Wave, targets: &[Operand], values: &Lanes<Self>);
}

impl<T: Value> Output for T {
    const TARGETS: usize = 1;

    fn write(wave: &mut Wave, targets: &[Operand], values: &Lanes<T>) {
        wave.set_vector(&targets[0], values);
    }
}

impl<T: Value> Output for (T, bool) {
    const TARGETS: usize = 2;

    fn write(wave: &mut Wave, targets: &[Operand], values: &Lanes<Self>) {
        wave.set_vector(&targets[0], &values.map(|(value, _)| value));
        wave.set_vector(&targets[1], &values.map(|(_, carry)| carry));
    }
}

/// Defines the function that makes an action of a lane's arithmetic on so many sources. The types of
/// `compute` say how each operand is read and written.
macro_rules! with_sources {
    ($name:ident: $($source:ident: $type:ident),*) => {
        fn $name<$($type: Value,)* R: Output>(
            operands: &[Operand],
            compute: impl Fn($($type),*) -> R + Send + Sync + 'static,
        ) -> Option<Action> {
            let (targets, &[$($source),*]) = operands.split_at_checked(R::TARGETS)? else {
                return None;
            };
            let targets = targets.to_vec();
            on_registers(move |wave| {
                $(let $source = wave.vector::<$type>(&$source);)*
                R::write(wave, &targets, &from_fn(|lane| compute($($source[lane]),*)));
            })
        }
    };
}

with_sources!(unary: a: A);
with_sources!(binary: a: A, b: B);
with_sources!(ternary: a: A, b: B, c: C);
with_sources!(quaternary: a: A, b: B, c: C, d: D);

/// `name` is a relation and a type, as in `lt_f32`.
pub fn compare(name: &str, operands: &[Operand]) -> Option<Action> {
    if name == "class_f32" {
        return binary(operands, |a: f32, classes: u32| (classes >> class(a)) & 1 == 1);
    }
    let (relation, type_name) = name.split_once('_')?;
    let relation = Relation::named(relation)?;
    match type_name {
        "f16" => binary(operands, move |a: f16, b| relation.holds(a, b)),
        "f32" => binary(operands, move |a: f32, b| relation.holds(a, b)),
        "u16" => binary(operands, move |a: u16, b| relation.holds(a, b)),
        "i16" => binary(operands, move |a: i16, b| relation.holds(a, b)),
        "u32" => binary(operands, move |a: u32, b| relation.holds(a, b)),
        "i32" => binary(operands, move |a: i32, b| relation.holds(a, b)),
        "u64" => binary(operands, move |a: u64, b| relation.holds(a, b)),
        "i64" => binary(operands, move |a: i64, b| relation.holds(a, b)),
        _ => None,
    }
}

/// `name` lacks its `v_`. With `clamps`, an integer saturates, and a float stays within [0, 1].
pub fn decode(name: &str, mut operands: Vec<Operand>, clamps: bool) -> Option<Action> {
    // The families have different names for some instructions.
    let mut name = name.replace("_nc_", "_").replace("_num_", "_").replace("mad_co_", "mad_");
    if name.contains("rev_") && name != "bfrev_b32" {
        // The sources are reversed. They come after the carry, if there is one.
        let first_source = if name.contains("_co") { 2 } else { 1 };
        operands.swap(first_source, first_source + 1);
        name = name.replace("rev_", "_");
    }
    if name.starts_with("fmac_") {
        operands.push(operands[0]);
    } else if name == "div_fmas_f32" || (name == "cndmask_b32" && operands.len() == 3) {
        operands.push(Operand::at(Place::Scalar(VCC)));
    }
    if clamps {
        return clamped(&name, &operands);
    }
    [moves, on_bits, on_integers, on_floats].into_iter().find_map(|table| table(&name, &operands))
}

fn clamped(name: &str, operands: &[Operand]) -> Option<Action> {
    match name {
        "add_u32" => binary(operands, u32::saturating_add),
        "sub_u32" => binary(operands, u32::saturating_sub),
        "sub_u16" => binary(operands, u16::saturating_sub),
        "max_f32" => binary(operands, |a, b| min(max(max(a, b), 0.0), 1.0)),
        _ => None,
    }
}

fn swap(first: Operand, second: Operand) -> Option<Action> {
    on_registers(move |wave| {
        let [of_first, of_second] = [first, second].map(|operand| wave.vector::<u32>(&operand));
        wave.set_vector(&first, &of_second);
        wave.set_vector(&second, &of_first);
    })
}

/// Copies and selections.
fn moves(name: &str, operands: &[Operand]) -> Option<Action> {
    match name {
        "mov_b16" => unary(operands, |a: u16| a),
        "mov_b32" | "accvgpr_read_b32" | "accvgpr_write_b32" | "accvgpr_mov_b32" => {
            unary(operands, |a: u32| a)
        }
        "mov_b64" => unary(operands, |a: u64| a),
        "cndmask_b16" => ternary(operands, |a: u16, b, takes_b: bool| if takes_b { b } else { a }),
        "cndmask_b32" => ternary(operands, |a: u32, b, takes_b: bool| if takes_b { b } else { a }),
        "swap_b32" => swap(operands[0], operands[1]),
        _ => None,
    }
}

/// Logic and shifts.
fn on_bits(name: &str, operands: &[Operand]) -> Option<Action> {
    match name {
        "not_b32" | "not_b16" => unary(operands, |a: u32| !a),
        "and_b32" | "and_b16" => binary(operands, |a: u32, b: u32| a & b),
        "or_b32" | "or_b16" => binary(operands, |a: u32, b: u32| a | b),
        "xor_b32" | "xor_b16" => binary(operands, |a: u32, b: u32| a ^ b),
        "or3_b32" => ternary(operands, |a: u32, b: u32, c: u32| a | b | c),
        "xor3_b32" => ternary(operands, |a: u32, b: u32, c: u32| a ^ b ^ c),
        "and_or_b32" => ternary(operands, |a: u32, b: u32, c: u32| (a & b) | c),
        "bfi_b32" => ternary(operands, |a: u32, b: u32, c: u32| (a & b) | (!a & c)),
        "bfe_u32" => ternary(operands, |a: u32, b: u32, c: u32| a.wrapping_shr(b) & bit_mask(c, 0)),
        "bfe_i32" => ternary(operands, |a: i32, b: u32, c: u32| {
            bit_field(a.into(), b & 31, c & 31, true) as i32
        }),
        "bfrev_b32" => unary(operands, u32::reverse_bits),
        "perm_b32" => ternary(operands, permute),
        "alignbit_b32" => ternary(operands, |a: u32, b: u32, c: u32| {
            (((a as u64) << 32 | b as u64) >> (c & 31)) as u32
        }),
        "pack_b32_f16" => binary(operands, |a: f16, b: f16| (a.bits() | b.bits() << 16) as u32),
        "lshl_b16" => binary(operands, |a: u16, b: u16| a << (b & 15)),
        "lshr_b16" => binary(operands, |a: u16, b: u16| a >> (b & 15)),
        "lshl_b32" => binary(operands, u32::wrapping_shl),
        "lshr_b32" => binary(operands, u32::wrapping_shr),
        "ashr_i32" => binary(operands, i32::wrapping_shr),
        "lshl_b64" => binary(operands, u64::wrapping_shl),
        "lshr_b64" => binary(operands, u64::wrapping_shr),
        "lshl_or_b32" => ternary(operands, |a: u32, b, c: u32| a.wrapping_shl(b) | c),
        "lshl_add_u32" => ternary(operands, |a: u32, b, c| a.wrapping_shl(b).wrapping_add(c)),
        "lshl_add_u64" => ternary(operands, |a: u64, b: u32, c| (a << (b & 7)).wrapping_add(c)),
        "add_lshl_u32" => ternary(operands, |a: u32, b, c| a.wrapping_add(b).wrapping_shl(c)),
        _ => None,
    }
}

/// The low 24 bits.
fn unsigned_24(a: u32) -> u64 {
    (a & 0xff_ffff).into()
}

fn signed_24(a: i32) -> i64 {
    (a << 8 >> 8).into()
}

/// Arithmetic on integers.
fn on_integers(name: &str, operands: &[Operand]) -> Option<Action> {
    match name {
        "add_u16" => binary(operands, u16::wrapping_add),
        "sub_u16" => binary(operands, u16::wrapping_sub),
        "add_u32" => binary(operands, u32::wrapping_add),
        "sub_u32" => binary(operands, u32::wrapping_sub),
        "add3_u32" => ternary(operands, |a: u32, b, c| a.wrapping_add(b).wrapping_add(c)),
        "xad_u32" => ternary(operands, |a: u32, b: u32, c| (a ^ b).wrapping_add(c)),
        "add_co_u32" => binary(operands, u32::overflowing_add),
        "sub_co_u32" => binary(operands, u32::overflowing_sub),
        "addc_co_u32" | "add_co_ci_u32" => ternary(operands, u32::carrying_add),
        "subb_co_u32" | "sub_co_ci_u32" => ternary(operands, u32::borrowing_sub),
        "mul_lo_u32" => binary(operands, u32::wrapping_mul),
        "mul_hi_u32" => binary(operands, |a: u32, b: u32| a.carrying_mul(b, 0).1),
        "mul_u32_u24" => binary(operands, |a, b| (unsigned_24(a) * unsigned_24(b)) as u32),
        "mul_hi_u32_u24" => {
            binary(operands, |a, b| ((unsigned_24(a) * unsigned_24(b)) >> 32) as u32)
        }
        "mul_i32_i24" => binary(operands, |a, b| (signed_24(a) * signed_24(b)) as u32),
        "mad_u32_u24" => ternary(operands, |a, b, c: u32| {
            c.wrapping_add((unsigned_24(a) * unsigned_24(b)) as u32)
        }),
        "mad_i32_i24" => {
            ternary(operands, |a, b, c: u32| c.wrapping_add((signed_24(a) * signed_24(b)) as u32))
        }
        "mad_u64_u32" => {
            ternary(operands, |a: u32, b: u32, c| (a as u64 * b as u64).overflowing_add(c))
        }
        "min_u16" => binary(operands, u16::min),
        "max_u16" => binary(operands, u16::max),
        "min_u32" => binary(operands, u32::min),
        "max_u32" => binary(operands, u32::max),
        "min_i32" => binary(operands, i32::min),
        "max_i32" => binary(operands, i32::max),
        "min3_u32" => ternary(operands, |a: u32, b, c| a.min(b).min(c)),
        "max3_u32" => ternary(operands, |a: u32, b, c| a.max(b).max(c)),
        "med3_u32" => ternary(operands, |a: u32, b, c| a.min(b).max(a.max(b).min(c))),
        "med3_i32" => ternary(operands, |a: i32, b, c| a.min(b).max(a.max(b).min(c))),
        "minmax_u32" => ternary(operands, |a: u32, b, c| a.min(b).max(c)),
        "maxmin_u32" => ternary(operands, |a: u32, b, c| a.max(b).min(c)),
        _ => None,
    }
}

/// Arithmetic on floats, and conversions.
fn on_floats(name: &str, operands: &[Operand]) -> Option<Action> {
    match name {
        "add_f32" => binary(operands, |a: f32, b: f32| a + b),
        "sub_f32" => binary(operands, |a: f32, b: f32| a - b),
        "mul_f32" => binary(operands, |a: f32, b: f32| a * b),
        "fma_f32" | "fmac_f32" | "fmaak_f32" | "fmamk_f32" => ternary(operands, f32::mul_add),
        "min_f32" => binary(operands, min),
        "max_f32" => binary(operands, max),
        "min3_f32" => ternary(operands, |a, b, c| min(min(a, b), c)),
        "max3_f32" => ternary(operands, |a, b, c| max(max(a, b), c)),
        "minmax_f32" => ternary(operands, |a, b, c| max(min(a, b), c)),
        "maxmin_f32" => ternary(operands, |a, b, c| min(max(a, b), c)),
        "trunc_f32" => unary(operands, f32::trunc),
        // LLVM's division of integers relies on more accuracy here than the manuals promise.
        "rcp_iflag_f32" => unary(operands, f32::recip),
        "rcp_f32" => unary(operands, |a| roughly(a, f64::recip)),
        "sqrt_f32" => unary(operands, |a| roughly(a, f64::sqrt)),
        "rsq_f32" => unary(operands, |a| roughly(a, |a| a.sqrt().recip())),
        "div_scale_f32" => ternary(operands, div_scale),
        "div_fmas_f32" => quaternary(operands, div_fmas),
        "div_fixup_f32" => ternary(operands, div_fixup),
        "cvt_f32_u32" => unary(operands, |a: u32| a as f32),
        "cvt_u32_f32" => unary(operands, |a: f32| a as u32),
        "cvt_f16_f32" => unary(operands, f16::from_f32),
        "cvt_f32_f16" => unary(operands, f16::to_f32),
        "cvt_f32_ubyte0" | "cvt_f32_ubyte1" | "cvt_f32_ubyte2" | "cvt_f32_ubyte3" => {
            let shift = 8 * name.strip_prefix("cvt_f32_ubyte")?.parse::<u32>().ok()?;
            unary(operands, move |a: u32| f32::from((a >> shift) as u8))
        }
        _ => None,
    }
}
