//! Runs the machine code of AMD's cards on the CPU. The stand-in for HSA in `../hsa` calls the three
//! functions here, and `../README.md` shows how the parts fit.
//!
//! Whatever would be a fault on a card is a panic within this crate.

mod dispatch;
mod instructions;
mod memory;
mod module;
mod syntax;
mod value;
mod wave;

use std::ffi::{CStr, c_char};

use dispatch::Packet;
use module::Module;

/// Loads the code object in the `len` bytes at `elf`, for the card whose architecture is `card`.
///
/// # Safety
///
/// The bytes must exist, and `card` must end with a zero.
#[unsafe(no_mangle)]
unsafe extern "C" fn interpreter_load(
    elf: *const u8,
    len: usize,
    card: *const c_char,
) -> Box<Module> {
    // SAFETY: the caller's promise.
    let (elf, card) = unsafe { (std::slice::from_raw_parts(elf, len), CStr::from_ptr(card)) };
    Box::new(Module::load(elf, &card.to_string_lossy()).expect("the code object loads"))
}

/// The address of the kernel descriptor `symbol`, or 0 if the module has no such symbol.
///
/// # Safety
///
/// `symbol` must end with a zero.
#[unsafe(no_mangle)]
unsafe extern "C" fn interpreter_find(module: &Module, symbol: *const c_char) -> u64 {
    // SAFETY: the caller's promise.
    let symbol = unsafe { CStr::from_ptr(symbol) }.to_string_lossy();
    module.descriptors.get(&*symbol).copied().unwrap_or(0)
}

/// Runs a kernel, and returns whether it ended with no fault.
///
/// # Safety
///
/// `allocations` must point to `count` pairs of a start and an end, in order and disjoint. Each pair
/// must be of memory that the kernel may read and write.
#[unsafe(no_mangle)]
unsafe extern "C" fn interpreter_run(
    module: &Module,
    packet: &Packet,
    allocations: *const [u64; 2],
    count: usize,
) -> bool {
    // SAFETY: the caller's promise.
    let allocations = unsafe { std::slice::from_raw_parts(allocations, count) };
    dispatch::run(module, packet, allocations.iter().map(|&[start, end]| (start, end)).collect())
}
