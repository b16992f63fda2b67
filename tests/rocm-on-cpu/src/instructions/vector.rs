//! The forms of a vector instruction: which parts of its registers it means, and its implied operands.

use super::{Action, across_lanes, lanewise, packed};
use crate::module::Family;
use crate::syntax::{EXEC, Field, Instruction, Operand, Place, SPARE};

pub fn decode(instruction: &mut Instruction, family: Family) -> Option<Action> {
    let name = &instruction.name["v_".len()..];
    match name {
        "fma_mix_f32" => return packed::mixed(instruction, None),
        "fma_mixlo_f16" => return packed::mixed(instruction, Some(Field::half(false))),
        "fma_mixhi_f16" => return packed::mixed(instruction, Some(Field::half(true))),
        _ => {}
    }
    if let Some(name) = name.strip_prefix("pk_") {
        return packed::decode(name, instruction);
    }
    if let Some(action) = across_lanes::decode(name, &instruction.operands, family) {
        return Some(action);
    }

    let mut operands = instruction.operands.clone();
    let mut comparison = name.strip_prefix("cmp_");
    // On RDNA, these comparisons write the mask of the active lanes and nothing else.
    if let Some(rest) = name.strip_prefix("cmpx_").filter(|_| family != Family::Cdna) {
        operands.insert(0, Operand::at(Place::Scalar(EXEC)));
        comparison = Some(rest);
    }
    if comparison.is_none() && keeps_other_half(name, family) {
        operands[0].field.get_or_insert(Field::half(false));
    }
    choose_fields(name, instruction, &mut operands)?;

    if let Some(comparison) = comparison {
        lanewise::compare(comparison, &operands)
    } else if let Some(name) = name.strip_prefix("s_") {
        on_scalars(name, operands)
    } else {
        lanewise::decode(name, operands, instruction.take_flag("clamp"))
    }
}

/// Whether the instruction has a result of 16 bits, and leaves the other half of its register.
fn keeps_other_half(name: &str, family: Family) -> bool {
    // The first type in a name is that of the result.
    let is_type = |word: &&str| word.get(1..).is_some_and(|bits| bits.parse::<u32>().is_ok());
    let has_16_bits = name.split('_').find(is_type).is_some_and(|word| word.ends_with("16"));
    // On CDNA, only the instructions that can choose their halves do so.
    let can_choose = ["fma_f16", "mad_u16", "mad_i16"].contains(&name) || name.contains("3_");
    has_16_bits && !name.starts_with("cvt_pk") && (family != Family::Cdna || can_choose)
}

/// Applies the modifiers that pick a half or a byte of an operand.
fn choose_fields(
    name: &str,
    instruction: &mut Instruction,
    operands: &mut [Operand],
) -> Option<()> {
    // This list has the sources first, and then the target.
    for (index, half) in instruction.take_list("op_sel").into_iter().flatten().enumerate() {
        if half == 1 {
            operands[(index + 1) % operands.len()].field = Some(Field::half(true));
        }
    }

    let has_second_source = instruction.modifiers.contains_key("src1_sel");
    let ends_with_a_mask = name == "cndmask_b32" || name.contains("c_co");
    let first_source =
        operands.len() - 1 - usize::from(has_second_source) - usize::from(ends_with_a_mask);
    let choices = [("dst_sel", 0), ("src0_sel", first_source), ("src1_sel", first_source + 1)];
    for (modifier, operand) in choices {
        // A part is `BYTE_2`, `WORD_1` or the whole, `DWORD`.
        if let Some(part) = instruction.modifiers.remove(modifier) {
            let width = if part.starts_with("BYTE") { 8 } else { 16 };
            let index = part.split_once('_').and_then(|(_, index)| index.parse::<u32>().ok());
            operands[operand].field = index.map(|index| Field { shift: index * width, width });
        }
    }
    match instruction.modifiers.remove("dst_unused") {
        Some("UNUSED_PAD") => operands[0].clears_the_rest = true,
        Some("UNUSED_PRESERVE") | None => {}
        Some(_) => return None,
    }
    Some(())
}

/// An instruction of RDNA4 that borrows the vector unit for one scalar.
fn on_scalars(name: &str, mut operands: Vec<Operand>) -> Option<Action> {
    let target = std::mem::replace(&mut operands[0], Operand::at(Place::Vector(SPARE)));
    let in_first_lane = lanewise::decode(name, operands, false)?;
    Some(Box::new(move |wave, memory| {
        let active = std::mem::replace(&mut wave.scalars[EXEC], 1);
        in_first_lane(wave, memory);
        wave.scalars[EXEC] = active;
        wave.set_scalar(&target, wave.vectors[SPARE][0]);
    }))
}
