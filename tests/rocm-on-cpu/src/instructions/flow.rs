//! Branches, barriers and the end of a program.

use super::{Action, on_registers};
use crate::syntax::{EXEC, Operand, Place, VCC};
use crate::wave::{State, Wave};

/// `name` lacks its `s_`.
pub fn decode(name: &str, operands: &[Operand]) -> Option<Action> {
    let first = operands.first().copied().unwrap_or_default();
    match name {
        "endpgm" => on_registers(|wave| wave.state = State::Ended),
        "barrier" | "barrier_wait" => on_registers(|wave| wave.state = State::AtBarrier),
        "getpc_b64" => on_registers(move |wave| wave.set_scalar(&first, wave.next_address)),
        "setpc_b64" => on_registers(move |wave| wave.next_address = wave.scalar(&first)),
        "branch" => branch(first, |_| true),
        "cbranch_scc0" => branch(first, |wave| !wave.condition),
        "cbranch_scc1" => branch(first, |wave| wave.condition),
        "cbranch_vccz" => branch(first, |wave| wave.mask(VCC) == 0),
        "cbranch_vccnz" => branch(first, |wave| wave.mask(VCC) != 0),
        "cbranch_execz" => branch(first, |wave| wave.mask(EXEC) == 0),
        "cbranch_execnz" => branch(first, |wave| wave.mask(EXEC) != 0),
        _ => None,
    }
}

/// `distance` counts words, in 16 bits with a sign.
fn branch(distance: Operand, is_taken: fn(&Wave) -> bool) -> Option<Action> {
    let Place::Integer(words) = distance.place else { return None };
    let bytes = 4 * i64::from(words as i16);
    on_registers(move |wave| {
        if is_taken(wave) {
            wave.next_address = wave.next_address.wrapping_add_signed(bytes);
        }
    })
}
