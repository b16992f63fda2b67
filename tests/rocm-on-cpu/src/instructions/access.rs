//! Loads, stores and atomics. Each address is made *flat*: its upper half says which memory it is in.

use std::array::from_fn;

use super::{Action, on_registers};
use crate::memory::{Access, PRIVATE_SPACE, SHARED_SPACE};
use crate::syntax::{EXEC, Instruction, Operand, Place};
use crate::wave::{Lanes, Wave};

/// The modifiers that choose how caches are used.
const CACHING: [&str; 8] = ["glc", "slc", "dlc", "sc0", "sc1", "nt", "th", "scope"];

/// The sum of two operands and a constant.
#[derive(Clone, Copy)]
struct Address {
    /// The upper half, for shared and for private memory, whose addresses have 32 bits.
    space: Option<u64>,
    terms: [Operand; 2],
    offset: i64,
}

impl Address {
    fn of_lanes(&self, wave: &Wave) -> Lanes<u64> {
        let [a, b] = self.terms.map(|term| match term.registers {
            2 => wave.vector(&term),
            _ => wave.vector::<u32>(&term).map(u64::from),
        });
        let sums = from_fn(|lane| a[lane].wrapping_add(b[lane]).wrapping_add_signed(self.offset));
        match self.space {
            Some(space) => sums.map(|sum| space << 32 | (sum & 0xffff_ffff)),
            None => sums,
        }
    }
}

/// What one lane moves, from a name such as `dwordx2`, `u16` or `short_d16_hi`.
#[derive(Clone, Copy)]
struct Datum {
    bytes: usize,
    is_signed: bool,
    /// The shift of the half of a register that is meant, if the other half stays.
    half: Option<u32>,
}

impl Datum {
    fn named(name: &str) -> Option<Self> {
        let half = name.contains("d16").then_some(if name.contains("_hi") { 16 } else { 0 });
        name.split('_').find_map(|word| {
            let bytes = match (word, word.strip_prefix("dwordx")) {
                ("byte" | "ubyte" | "sbyte", _) => 1,
                ("short" | "ushort" | "sshort", _) => 2,
                ("dword", _) => 4,
                (_, Some(words)) => 4 * words.parse::<usize>().ok()?,
                _ => word.strip_prefix(['b', 'u', 'i'])?.parse::<usize>().ok()? / 8,
            };
            Some(Self { bytes, is_signed: word.starts_with(['i', 's']) && word != "short", half })
        })
    }

    fn words(self) -> usize {
        self.bytes.div_ceil(4)
    }

    /// # Safety
    ///
    /// The datum's bytes must exist at `start`.
    #[inline(always)]
    unsafe fn read_word(self, start: *const u8, word: usize) -> u32 {
        // SAFETY: the caller's promise.
        unsafe {
            match (self.bytes, self.is_signed) {
                (1, false) => start.read().into(),
                (1, true) => start.cast::<i8>().read() as u32,
                (2, false) => start.cast::<u16>().read_unaligned().into(),
                (2, true) => start.cast::<i16>().read_unaligned() as u32,
                _ => start.cast::<u32>().add(word).read_unaligned(),
            }
        }
    }

    /// # Safety
    ///
    /// The datum's bytes must exist at `start`.
    #[inline(always)]
    unsafe fn write_word(self, start: *mut u8, word: usize, value: u32) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.bytes {
                1 => start.write(value as u8),
                2 => start.cast::<u16>().write_unaligned(value as u16),
                _ => start.cast::<u32>().add(word).write_unaligned(value),
            }
        }
    }
}

/// Loads a datum from one address or from each of two, into consecutive registers.
fn load(target: Operand, first: Address, second: Option<Address>, datum: Datum) -> Option<Action> {
    let first_register = target.register();
    Some(Box::new(move |wave, memory| {
        // The target may hold an address, so all addresses are read first.
        let all = [Some(first.of_lanes(wave)), second.map(|second| second.of_lanes(wave))];
        for (index, addresses) in all.iter().flatten().enumerate() {
            for lane in wave.active_lanes() {
                let start = memory.locate(wave, lane, addresses[lane], datum.bytes, Access::Read);
                for word in 0..datum.words() {
                    // SAFETY: `locate` has found these bytes.
                    let value = unsafe { datum.read_word(start, word) };
                    let bits =
                        &mut wave.vectors[first_register + index * datum.words() + word][lane];
                    *bits = match datum.half {
                        Some(shift) => (*bits & !(0xffff << shift)) | (value & 0xffff) << shift,
                        None => value,
                    };
                }
            }
        }
    }))
}

/// Stores each source at its address.
fn store(sources: Vec<(Operand, Address)>, datum: Datum) -> Option<Action> {
    Some(Box::new(move |wave, memory| {
        for (source, address) in &sources {
            let addresses = address.of_lanes(wave);
            let first_register = source.register();
            for lane in wave.active_lanes() {
                let start = memory.locate(wave, lane, addresses[lane], datum.bytes, Access::Write);
                for word in 0..datum.words() {
                    let value =
                        wave.vectors[first_register + word][lane] >> datum.half.unwrap_or(0);
                    // SAFETY: `locate` has found these bytes.
                    unsafe { datum.write_word(start, word, value) };
                }
            }
        }
    }))
}

/// A `target` gets the old word.
fn atomic(
    name: &str,
    target: Option<Operand>,
    address: Address,
    source: Operand,
) -> Option<Action> {
    // From the old word and the source.
    let change: fn(u32, u32) -> u32 = match name {
        "add_u32" => u32::wrapping_add,
        "add_f32" => |old, x| (f32::from_bits(old) + f32::from_bits(x)).to_bits(),
        "xor" | "xor_b32" => |old, x| old ^ x,
        _ => return None,
    };
    let register = source.register();
    Some(Box::new(move |wave, memory| {
        let addresses = address.of_lanes(wave);
        for lane in wave.active_lanes() {
            let word = memory.locate(wave, lane, addresses[lane], 4, Access::Atomic).cast::<u32>();
            let x = wave.vectors[register][lane];
            // SAFETY: `locate` has found these bytes, and only one wave runs at a time.
            let old = unsafe {
                let old = word.read_unaligned();
                word.write_unaligned(change(old, x));
                old
            };
            if let Some(target) = target {
                wave.vectors[target.register()][lane] = old;
            }
        }
    }))
}

/// One load for the whole wave.
fn scalar_load(
    [target, base, distance]: [Operand; 3],
    offset: i64,
    datum: Datum,
) -> Option<Action> {
    let first_register = target.register();
    Some(Box::new(move |wave, memory| {
        let distance: i64 = match distance.place {
            Place::Scalar(_) => wave.scalar::<u32>(&distance).into(),
            _ => wave.scalar(&distance),
        };
        // The card ignores the bits that would misalign the address.
        let alignment = datum.bytes.min(4) as u64;
        let address = wave.scalar::<u64>(&base).wrapping_add_signed(distance + offset);
        let start = memory.locate(wave, 0, address & !(alignment - 1), datum.bytes, Access::Read);
        for word in 0..datum.words() {
            // SAFETY: `locate` has found these bytes.
            wave.scalars[first_register + word] = unsafe { datum.read_word(start, word) };
        }
    }))
}

/// Each lane takes the source of the lane that it names, in bytes. An inactive lane gives zero.
fn shuffle([target, choice, source]: [Operand; 3], offset: i64) -> Option<Action> {
    on_registers(move |wave| {
        let values = wave.vector::<u32>(&source);
        let active = wave.mask(EXEC);
        let taken = wave.vector::<u32>(&choice).map(|bytes| {
            let lane = (bytes as usize + offset as usize) / 4 % wave.lanes;
            if (active >> lane) & 1 == 1 { values[lane] } else { 0 }
        });
        wave.set_vector(&target, &taken);
    })
}

/// An access to two places in shared memory, whose offsets count data, or 64 data each.
fn shared_pair(
    instruction: &mut Instruction,
    [a, b, c]: [Operand; 3],
    datum: Datum,
) -> Option<Action> {
    let name = instruction.name;
    let is_load = name.starts_with("ds_read") || name.starts_with("ds_load");
    let is_strided = name.contains("st64") || name.contains("stride64");
    let stride = datum.bytes as i64 * if is_strided { 64 } else { 1 };
    let [first, second] = ["offset0", "offset1"].map(|modifier| Address {
        space: Some(SHARED_SPACE),
        terms: [if is_load { b } else { a }, Operand::default()],
        offset: stride * instruction.take_number(modifier).unwrap_or(0),
    });
    if is_load {
        load(a, first, Some(second), datum)
    } else {
        store(vec![(b, first), (c, second)], datum)
    }
}

pub fn decode(instruction: &mut Instruction) -> Option<Action> {
    for modifier in CACHING {
        instruction.take_flag(modifier);
    }
    let (unit, operation) = instruction.name.split_once('_')?;
    let (verb, datum_name) = operation.split_once('_')?;
    let offset = instruction.take_number("offset").unwrap_or(0);
    let count = instruction.operands.len();
    let [a, b, c, d] =
        from_fn(|index| instruction.operands.get(index).copied().unwrap_or_default());
    let space = match unit {
        "ds" => Some(SHARED_SPACE),
        "scratch" => Some(PRIVATE_SPACE),
        "s" | "global" | "flat" => None,
        _ => return None,
    };
    let address = |first, second| Address { space, terms: [first, second], offset };
    let datum = Datum::named(datum_name);
    match (unit, verb) {
        ("s", "load") => scalar_load([a, b, c], offset, datum?),
        ("ds", "bpermute") => shuffle([a, b, c], offset),
        ("ds", _) if verb.contains('2') || datum_name.starts_with("2addr") => {
            shared_pair(instruction, [a, b, c], datum?)
        }
        (_, "load" | "read") => load(a, address(b, c), None, datum?),
        (_, "store" | "write") => store(vec![(b, address(a, c))], datum?),
        _ => {
            let name = operation.trim_start_matches("atomic_").replace("_rtn", "");
            let has_target = count == if unit == "global" { 4 } else { 3 };
            if has_target {
                atomic(&name, Some(a), address(b, d), c)
            } else {
                atomic(&name, None, address(a, c), b)
            }
        }
    }
}
