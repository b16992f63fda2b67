//! Finds overlaps among many buffers.

use std::collections::BTreeMap;
use std::fmt::Display;

use rustc_hash::FxHashMap;

use crate::Buffer;
use crate::error::{Checked, ErrorKind};

/// Named ranges of memory, none of which overlaps another.
#[derive(Default)]
pub(crate) struct Written(FxHashMap<usize, BTreeMap<usize, (usize, String)>>);

impl Written {
    pub fn insert(&mut self, name: String, buffer: &Buffer) {
        let bytes = buffer.bytes();
        if !bytes.is_empty() {
            let ranges = self.0.entry(buffer.allocation().id()).or_default();
            ranges.insert(bytes.start, (bytes.end, name));
        }
    }

    /// Inserts `buffer`, which must overlap none of the ranges.
    pub fn claim(&mut self, name: String, buffer: &Buffer) -> Checked {
        self.avoid(&name, buffer)?;
        self.insert(name, buffer);
        Ok(())
    }

    /// `buffer` overlaps none of the ranges.
    pub fn avoid(&self, name: impl Display, buffer: &Buffer) -> Checked {
        let (bytes, ranges) = (buffer.bytes(), self.0.get(&buffer.allocation().id()));
        match ranges.and_then(|ranges| ranges.range(..bytes.end).next_back()) {
            Some((_, (end, other))) if *end > bytes.start && !bytes.is_empty() => {
                Err(ErrorKind::Overlap { name: name.to_string(), other: other.clone() })
            }
            _ => Ok(()),
        }
    }
}
