//! Turns an instruction into what it does. AMD's manuals of the instruction sets of CDNA3, RDNA3 and
//! RDNA4 define each.
//!
//! Only the instructions of our kernels are here, with the near twins that LLVM picks by turns.
//! To add another, find its kind below, and add its
//! name to that file's table.

mod access;
mod across_lanes;
mod flow;
mod lanewise;
mod numbers;
mod packed;
mod scalar;
mod vector;

use crate::memory::Memory;
use crate::module::Family;
use crate::syntax::Instruction;
use crate::wave::Wave;

/// What an instruction does.
pub type Action = Box<dyn Fn(&mut Wave, &mut Memory) + Send + Sync>;

/// Each instruction ends before the next begins here. So those that begin with these names do
/// nothing: the waits, the hints and the control of caches.
const IDLE: [&str; 16] = [
    "buffer_gl",
    "buffer_inv",
    "buffer_wb",
    "global_inv",
    "global_wb",
    "s_barrier_signal",
    "s_clause",
    "s_code_end",
    "s_delay_alu",
    "s_inst_prefetch",
    "s_nop",
    "s_sendmsg",
    "s_set_inst_prefetch",
    "s_setprio",
    "s_wait",
    "v_nop",
];

/// The action of an instruction that uses only registers.
fn on_registers(action: impl Fn(&mut Wave) + Send + Sync + 'static) -> Option<Action> {
    Some(Box::new(move |wave, _| action(wave)))
}

/// `None` for an instruction or a modifier that is not known.
pub fn decode(text: &str, family: Family) -> Option<Action> {
    if let Some((first, second)) = text.split_once(" :: ") {
        return dual(first, second, family);
    }
    let mut instruction = Instruction::parse(text);
    if IDLE.iter().any(|start| instruction.name.starts_with(start)) {
        return on_registers(|_| {});
    }
    let operands = &instruction.operands;
    let action = match instruction.name.split_once('_')? {
        ("s", name) if !name.starts_with("load") => {
            flow::decode(name, operands).or_else(|| scalar::decode(name, operands))
        }
        ("v", _) => vector::decode(&mut instruction, family),
        _ => access::decode(&mut instruction),
    };
    action.filter(|_| instruction.modifiers.is_empty())
}

/// Two instructions of RDNA that are issued together. Both read before either writes.
fn dual(first: &str, second: &str, family: Family) -> Option<Action> {
    let first_target = Instruction::parse(first).operands[0].register();
    let first = decode(&first.replace("_dual", ""), family)?;
    let second = decode(&second.replace("_dual", ""), family)?;
    Some(Box::new(move |wave, memory| {
        let before = wave.vectors[first_target];
        first(wave, memory);
        let after = std::mem::replace(&mut wave.vectors[first_target], before);
        second(wave, memory);
        wave.vectors[first_target] = after;
    }))
}
