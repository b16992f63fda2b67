//! One instruction, as `llvm-objdump` prints it.

use std::collections::HashMap;

use crate::memory::{PRIVATE_SPACE, SHARED_SPACE};

/// The scalar registers with names: a mask of conditions, those of trap handlers, the mask of the
/// active lanes, and the register that is always zero.
pub const VCC: usize = 106;
pub const TRAP_REGISTERS: usize = 108;
pub const EXEC: usize = 126;
pub const NULL: usize = 128;

/// The interpreter has two vector registers of its own, before the program's `v0`.
pub const SPARE: usize = 0;
pub const FIRST_VECTOR: usize = 2;

/// Where an operand's bits come from.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Place {
    /// An operand that is left out, and counts as zero.
    #[default]
    Off,
    Vector(usize),
    Scalar(usize),
    Condition,
    /// A small constant, which is part of the instruction's code.
    Integer(i64),
    Float(f64),
    /// A word that follows the instruction.
    Literal(u64),
}

/// Some bits of a register.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub shift: u32,
    pub width: u32,
}

impl Field {
    pub fn half(is_upper: bool) -> Self {
        Self { shift: if is_upper { 16 } else { 0 }, width: 16 }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Operand {
    pub place: Place,
    /// How many registers it has, from its place on.
    pub registers: usize,
    pub is_negated: bool,
    pub is_absolute: bool,
    /// The part of the register that is meant, if not the whole.
    pub field: Option<Field>,
    /// For reading a field.
    pub extends_sign: bool,
    /// For writing a field.
    pub clears_the_rest: bool,
}

impl Operand {
    pub fn at(place: Place) -> Self {
        Self { place, registers: 1, ..Self::default() }
    }

    pub fn register(&self) -> usize {
        match self.place {
            Place::Vector(index) | Place::Scalar(index) => index,
            other => panic!("{other:?} is no register"),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        Self::constant(text).or_else(|| Self::modified(text)).or_else(|| Self::named(text))
    }

    fn constant(text: &str) -> Option<Self> {
        let integer = text.parse().ok().map(Place::Integer);
        let literal = || number(text).map(|value| Place::Literal(value as u64));
        let float = || text.parse().ok().map(Place::Float);
        integer.or_else(literal).or_else(float).map(Self::at)
    }

    fn modified(text: &str) -> Option<Self> {
        let within = |open, close| Self::parse(text.strip_prefix(open)?.strip_suffix(close)?);
        if let Some(inner) = within("-", "").or_else(|| within("neg(", ")")) {
            Some(Self { is_negated: true, ..inner })
        } else if let Some(inner) = within("|", "|") {
            Some(Self { is_absolute: true, ..inner })
        } else if let Some(inner) = within("sext(", ")") {
            Some(Self { extends_sign: true, ..inner })
        } else {
            let inner = within("", ".l").or_else(|| within("", ".h"))?;
            Some(Self { field: Some(Field::half(text.ends_with('h'))), ..inner })
        }
    }

    fn named(text: &str) -> Option<Self> {
        let (place, registers) = match text {
            "off" => (Place::Off, 0),
            "vcc" => (Place::Scalar(VCC), 2),
            "vcc_lo" => (Place::Scalar(VCC), 1),
            "vcc_hi" => (Place::Scalar(VCC + 1), 1),
            "exec" => (Place::Scalar(EXEC), 2),
            "exec_lo" => (Place::Scalar(EXEC), 1),
            "exec_hi" => (Place::Scalar(EXEC + 1), 1),
            "m0" => (Place::Scalar(124), 1),
            "null" => (Place::Scalar(NULL), 1),
            "scc" | "src_scc" => (Place::Condition, 1),
            "src_shared_base" => (Place::Integer((SHARED_SPACE << 32) as i64), 1),
            "src_private_base" => (Place::Integer((PRIVATE_SPACE << 32) as i64), 1),
            _ => numbered(text)?,
        };
        Some(Self { registers, ..Self::at(place) })
    }
}

/// The first of the registers `v7` or `s[4:5]`, and their count.
fn numbered(text: &str) -> Option<(Place, usize)> {
    let (file, range) = text.split_at(text.find(|letter: char| !letter.is_alphabetic())?);
    let range = range.trim_matches(['[', ']']);
    let (first, last) = range.split_once(':').unwrap_or((range, range));
    let first: usize = first.parse().ok()?;
    let last: usize = last.parse().ok()?;
    let place = match file {
        "v" => Place::Vector(FIRST_VECTOR + first),
        "a" => Place::Vector(FIRST_VECTOR + 256 + first),
        "s" => Place::Scalar(first),
        "ttmp" => Place::Scalar(TRAP_REGISTERS + first),
        _ => return None,
    };
    Some((place, last - first + 1))
}

/// In decimal or in hexadecimal.
fn number(text: &str) -> Option<i64> {
    if let Some(digits) = text.strip_prefix("0x") {
        u64::from_str_radix(digits, 16).ok().map(|value| value as i64)
    } else if let Some(digits) = text.strip_prefix("-0x") {
        i64::from_str_radix(digits, 16).ok().map(|value| -value)
    } else {
        text.parse().ok()
    }
}

pub struct Instruction<'a> {
    /// Without the suffix that names its encoding.
    pub name: &'a str,
    pub operands: Vec<Operand>,
    /// A decoder takes out each modifier that it honours. An instruction with any left is not known,
    /// so that none is ignored by accident.
    pub modifiers: HashMap<&'a str, &'a str>,
}

impl<'a> Instruction<'a> {
    pub fn parse(text: &'a str) -> Self {
        let mut words = text.split_whitespace().map(|word| word.trim_end_matches(','));
        let mut name = words.next().unwrap_or_default();
        for encoding in ["_dpp", "_sdwa", "_e32", "_e64"] {
            name = name.trim_end_matches(encoding);
        }
        let mut parsed = Self { name, operands: Vec::new(), modifiers: HashMap::new() };
        for word in words {
            if let Some(operand) = Operand::parse(word) {
                parsed.operands.push(operand);
            } else {
                let (modifier, value) = word.split_once(':').unwrap_or((word, ""));
                parsed.modifiers.insert(modifier, value);
            }
        }
        parsed
    }

    pub fn take_flag(&mut self, modifier: &str) -> bool {
        self.modifiers.remove(modifier).is_some()
    }

    pub fn take_number(&mut self, modifier: &str) -> Option<i64> {
        self.modifiers.remove(modifier).and_then(number)
    }

    pub fn take_list(&mut self, modifier: &str) -> Option<Vec<usize>> {
        let items = self.modifiers.remove(modifier)?.trim_matches(['[', ']']);
        items.split(',').map(|item| item.parse().ok()).collect()
    }

    /// A list with a bit for each source. Those that are not listed get `default`.
    pub fn take_bits(&mut self, modifier: &str, default: bool) -> [bool; 4] {
        let list = self.take_list(modifier).unwrap_or_default();
        std::array::from_fn(|index| list.get(index).map_or(default, |&bit| bit == 1))
    }
}
