//! Finds overlaps among many buffers.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::sync::Arc;

use crate::Buffer;
use crate::error::{Checked, ErrorKind};

/// Named ranges of memory, none of which overlaps another: by allocation and start, the end and the name.
pub(crate) struct Written<Name = String>(BTreeMap<(usize, usize), (usize, Name)>);

/// A tensor's name, which is put in quotes only if an error needs it.
pub(crate) struct Quoted(pub Arc<str>);

impl Display for Quoted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}

impl<Name> Default for Written<Name> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<Name: Display> Written<Name> {
    pub fn insert(&mut self, name: Name, buffer: &Buffer) {
        let bytes = buffer.bytes();
        if !bytes.is_empty() {
            self.0.insert((buffer.allocation().id(), bytes.start), (bytes.end, name));
        }
    }

    /// Inserts `buffer`, which must overlap none of the ranges.
    pub fn claim(&mut self, name: Name, buffer: &Buffer) -> Checked {
        self.avoid(&name, buffer)?;
        self.insert(name, buffer);
        Ok(())
    }

    /// `buffer` overlaps none of the ranges.
    pub fn avoid(&self, name: impl Display, buffer: &Buffer) -> Checked {
        let (bytes, id) = (buffer.bytes(), buffer.allocation().id());
        match self.0.range(..(id, bytes.end)).next_back() {
            Some((start, (end, other)))
                if start.0 == id && *end > bytes.start && !bytes.is_empty() =>
            {
                Err(ErrorKind::Overlap { name: name.to_string(), other: other.to_string() })
            }
            _ => Ok(()),
        }
    }
}
