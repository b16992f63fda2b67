//! A wave's registers. A *wave* is AMD's word for a plane, and a *lane* is one of its units.

use std::array::from_fn;

use half::f16;

use crate::memory::POISON;
use crate::syntax::{EXEC, FIRST_VECTOR, Field, NULL, Operand, Place};
use crate::value::{Kind, Value};

/// A value for each lane. A wave of 32 uses the first half.
pub type Lanes<T> = [T; 64];

/// `NULL` reads as zero, also as an operand of many words.
pub type ScalarRegisters = [u32; NULL + 16];

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Running,
    AtBarrier,
    Ended,
}

pub struct Wave {
    /// Among the waves of its cube.
    pub index: usize,
    pub lanes: usize,
    pub state: State,
    /// That of the next instruction.
    pub next_address: u64,
    pub scalars: ScalarRegisters,
    pub vectors: Vec<Lanes<u32>>,
    /// The scalar unit's condition code, which the manuals call SCC.
    pub condition: bool,
    /// Each lane's private memory, one after another.
    pub private: Vec<u8>,
}

/// The value that `operand` makes of a register's `bits`.
#[inline(always)]
fn modified<T: Value>(operand: &Operand, mut bits: u64) -> T {
    if let Some(Field { shift, width }) = operand.field {
        let at_top = bits << (64 - shift - width);
        bits = if operand.extends_sign {
            (at_top as i64 >> (64 - width)) as u64
        } else {
            at_top >> (64 - width)
        };
    }
    let sign = 1 << (T::BITS - 1);
    let cleared = if operand.is_absolute { sign } else { 0 };
    let flipped = if operand.is_negated { sign } else { 0 };
    T::of_bits((bits & !cleared) ^ flipped)
}

fn joined(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

impl Wave {
    pub fn new(index: usize, lanes: usize, vector_registers: usize, private_bytes: usize) -> Self {
        Self {
            index,
            lanes,
            state: State::Ended,
            next_address: 0,
            scalars: [POISON; _],
            vectors: vec![[POISON; 64]; FIRST_VECTOR + vector_registers + 1],
            condition: false,
            private: vec![POISON as u8; private_bytes * lanes],
        }
    }

    /// The bit for each lane that begins in a scalar register.
    pub fn mask(&self, register: usize) -> u64 {
        let high = if self.lanes == 64 { self.scalars[register + 1] } else { 0 };
        joined(self.scalars[register], high)
    }

    pub fn set_mask(&mut self, register: usize, mask: u64) {
        if register != NULL {
            self.scalars[register] = mask as u32;
            if self.lanes == 64 {
                self.scalars[register + 1] = (mask >> 32) as u32;
            }
        }
    }

    pub fn active_lanes(&self) -> impl Iterator<Item = usize> + use<> {
        let active = self.mask(EXEC);
        (0..self.lanes).filter(move |lane| (active >> lane) & 1 == 1)
    }

    // The four accessors are not inlined, since hundreds of instructions call them.

    #[inline(never)]
    pub fn scalar<T: Value>(&self, operand: &Operand) -> T {
        let bits = match operand.place {
            Place::Scalar(register) => joined(self.scalars[register], self.scalars[register + 1]),
            Place::Integer(value) => value as u64,
            Place::Literal(bits) if T::KIND == Kind::Signed => bits as i32 as u64,
            Place::Literal(bits) => bits,
            Place::Float(value) if T::BITS == 64 => value.to_bits(),
            Place::Float(value) if T::BITS == 16 && T::KIND == Kind::Float => {
                f16::from_f64(value).bits()
            }
            Place::Float(value) => (value as f32).bits(),
            Place::Condition => self.condition.into(),
            Place::Off => 0,
            Place::Vector(_) => panic!("a vector register stands where a scalar belongs"),
        };
        modified(operand, bits)
    }

    #[inline(never)]
    pub fn set_scalar<T: Value>(&mut self, operand: &Operand, value: T) {
        let register = operand.register();
        if register != NULL {
            self.scalars[register] = value.bits() as u32;
            if T::BITS == 64 {
                self.scalars[register + 1] = (value.bits() >> 32) as u32;
            }
        }
    }

    #[inline(never)]
    pub fn vector<T: Value>(&self, operand: &Operand) -> Lanes<T> {
        let Place::Vector(register) = operand.place else {
            if T::BITS == 1 {
                let mask: u64 = self.scalar(operand);
                return from_fn(|lane| T::of_bits(mask >> lane));
            }
            return [self.scalar(operand); 64];
        };
        let low = &self.vectors[register];
        let high = &self.vectors[register + usize::from(T::BITS == 64)];
        if operand.field.is_some() || operand.is_negated || operand.is_absolute {
            return from_fn(|lane| modified(operand, joined(low[lane], high[lane])));
        }
        from_fn(|lane| T::of_bits(joined(low[lane], high[lane])))
    }

    /// Writes the active lanes. A mask gets zero for the other lanes.
    #[inline(never)]
    pub fn set_vector<T: Value>(&mut self, operand: &Operand, values: &Lanes<T>) {
        let active = self.mask(EXEC);
        let first = operand.register();
        if T::BITS == 1 {
            let mask = (0..64).fold(0, |mask, lane| mask | values[lane].bits() << lane);
            return self.set_mask(first, mask & active);
        }
        let Field { shift, width } = operand.field.unwrap_or(Field { shift: 0, width: 32 });
        let field_bits = u32::MAX >> (32 - width) << shift;
        let written_bits = if operand.clears_the_rest { u32::MAX } else { field_bits };
        for word in 0..T::BITS.div_ceil(32) as usize {
            let register = &mut self.vectors[first + word];
            let word_of = |lane: usize| (values[lane].bits() >> (32 * word)) as u32;
            if active.count_ones() as usize == self.lanes && operand.field.is_none() {
                *register = from_fn(word_of);
                continue;
            }
            // With no branch, this loop becomes vector instructions of the host.
            for (lane, bits) in register.iter_mut().enumerate() {
                let changed = written_bits & ((active >> lane) as u32 & 1).wrapping_neg();
                *bits = (*bits & !changed) | ((word_of(lane) << shift) & field_bits & changed);
            }
        }
    }
}
