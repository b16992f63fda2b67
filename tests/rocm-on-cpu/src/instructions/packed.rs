//! The vector instructions that work on two numbers in each lane, or mix f16 with f32.

use std::array::from_fn;

use half::f16;

use super::{Action, lanewise, on_registers};
use crate::syntax::{Field, Instruction, Operand, Place, SPARE};
use crate::wave::Lanes;

/// The lower or the upper number of a source. With `is_wide`, a number is a whole register.
fn part_of(mut source: Operand, is_upper: bool, is_wide: bool) -> Operand {
    if !is_wide {
        source.field = Some(Field::half(is_upper));
    } else if is_upper {
        source.place = match source.place {
            Place::Vector(register) => Place::Vector(register + 1),
            Place::Scalar(register) => Place::Scalar(register + 1),
            // A constant is extended to 64 bits.
            Place::Integer(..0) => Place::Integer(-1),
            _ => Place::Integer(0),
        };
    }
    source
}

/// Two instructions in one, each on its own choice of the sources' parts. `name` lacks its `v_pk_`.
pub fn decode(name: &str, instruction: &mut Instruction) -> Option<Action> {
    let is_wide = name.ends_with("32");
    let mut takes_upper =
        [instruction.take_bits("op_sel", false), instruction.take_bits("op_sel_hi", true)];
    let negates = [instruction.take_bits("neg_lo", false), instruction.take_bits("neg_hi", false)];
    let clamps = instruction.take_flag("clamp");
    let (&target, all_sources) = instruction.operands.split_first()?;
    let mut sources = [all_sources; 2];
    // A move has one source for each of its results.
    if name == "mov_b32" {
        sources = [&all_sources[..1], &all_sources[1..]];
        takes_upper[1][0] = takes_upper[0][1];
    }

    // Each result goes to a spare register first, since the target may be a source too.
    let [lower, upper] = [0, 1].map(|result| {
        let parts = sources[result].iter().enumerate().map(|(index, &source)| Operand {
            is_negated: negates[result][index],
            ..part_of(source, takes_upper[result][index], is_wide)
        });
        let spare = Operand::at(Place::Vector(SPARE + result));
        lanewise::decode(name, [spare].into_iter().chain(parts).collect(), clamps)
    });
    let (lower, upper) = (lower?, upper?);
    Some(Box::new(move |wave, memory| {
        lower(wave, memory);
        upper(wave, memory);
        let [low, high] = [wave.vectors[SPARE], wave.vectors[SPARE + 1]];
        if is_wide {
            let both = from_fn(|lane| u64::from(low[lane]) | u64::from(high[lane]) << 32);
            wave.set_vector(&target, &both);
        } else {
            wave.set_vector(&target, &from_fn(|lane| (low[lane] & 0xffff) | high[lane] << 16));
        }
    }))
}

/// `a * b + c` in f32, where each source may be f16. With a `result_half`, the result is f16.
pub fn mixed(instruction: &mut Instruction, result_half: Option<Field>) -> Option<Action> {
    let is_upper = instruction.take_bits("op_sel", false);
    let is_f16 = instruction.take_bits("op_sel_hi", false);
    let target = Operand { field: result_half, ..instruction.operands[0] };
    let sources: [_; 3] = from_fn(|index| Operand {
        field: is_f16[index].then_some(Field::half(is_upper[index])),
        ..instruction.operands[index + 1]
    });
    on_registers(move |wave| {
        let [a, b, c] = sources.map(|source| match source.field {
            Some(_) => wave.vector(&source).map(f16::to_f32),
            None => wave.vector(&source),
        });
        let results: Lanes<f32> = from_fn(|lane| a[lane].mul_add(b[lane], c[lane]));
        match result_half {
            Some(_) => wave.set_vector(&target, &results.map(f16::from_f32)),
            None => wave.set_vector(&target, &results),
        }
    })
}
