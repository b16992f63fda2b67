//! An attribute's weights and moments on the device, cut by rows where one buffer is too small.

use std::ops::Range;
use std::sync::Arc;

use super::attribute::Shape;
use super::sheet::Sheet;
use crate::error::Checked;
use crate::plan::pieces;
use crate::written::Written;
use crate::{Buffer, Device};

/// What a step takes one gradient for: an attribute, or some rows of one that is too large for one buffer.
#[derive(Clone, Debug)]
pub struct Part {
    name: Arc<str>,
    rows: Range<usize>,
    weights: Buffer,
}

impl Part {
    /// The attribute's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The rows that this part covers.
    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    /// Their weights, as a table of these rows alone in the attribute's layout.
    pub fn weights(&self) -> &Buffer {
        &self.weights
    }
}

/// The rows of one launch: they have one buffer of weights and one of moments.
pub(super) struct Segment {
    pub rows: Range<usize>,
    /// The index of the part that it lies in.
    pub part: usize,
    pub weights: Sheet,
    /// Where each `m` lies. Its `v` follows it.
    pub pairs: Sheet,
}

pub(super) struct Stored {
    pub shape: Shape,
    /// At least one, and so with `segments`.
    pub parts: Vec<Part>,
    pub segments: Vec<Segment>,
}

/// `rows` in ranges of at most `most`. No rows are one empty range.
fn cuts(rows: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let (start, empty) = (rows.start, rows.is_empty().then_some(rows.clone()));
    pieces(rows.len(), most.max(1))
        .map(move |range| start + range.start..start + range.end)
        .chain(empty)
}

impl Stored {
    /// Takes the caller's `weights` and `pairs`, whose lengths have been checked, and allocates zeros for
    /// whichever is not given.
    pub fn new(
        device: &Device,
        shape: Shape,
        rows: usize,
        weights: Option<&Buffer>,
        pairs: Option<&Buffer>,
    ) -> Checked<Self> {
        let (width, capacity) =
            (shape.width(), device.max_buffer_bytes() as usize / size_of::<f32>());
        let most = |given: Option<&Buffer>, row: usize| given.map_or(capacity / row, |_| rows);
        let zeros = |len| Buffer::of_value(device, len, 0.0f32);
        let (mut parts, mut segments) = (Vec::new(), Vec::new());
        for part_rows in cuts(0..rows, most(weights, shape.pitch())) {
            let buffer =
                weights.cloned().map_or_else(|| zeros(part_rows.len() * shape.pitch()), Ok)?;
            let sheet = Sheet::new(buffer.clone(), shape.layout, part_rows.len(), width, 1);
            for own in cuts(part_rows.clone(), most(pairs, 2 * width)) {
                let pairs = match pairs {
                    Some(all) => {
                        Sheet::new(all.clone(), shape.dense(), rows, width, 2).at(own.start, 0)
                    }
                    None => Sheet::new(
                        zeros(2 * own.len() * width)?,
                        shape.dense(),
                        own.len(),
                        width,
                        2,
                    ),
                };
                let weights = sheet.at(own.start - part_rows.start, 0);
                segments.push(Segment { rows: own, part: parts.len(), weights, pairs });
            }
            parts.push(Part { name: shape.name.clone(), rows: part_rows, weights: buffer });
        }
        Ok(Self { shape, parts, segments })
    }

    pub fn device(&self) -> &Device {
        self.parts[0].weights.device()
    }

    /// Adds all that a step writes, none of which may overlap what is there.
    pub fn claim(&self, written: &mut Written) -> Checked {
        let name = &self.shape.name;
        self.parts.iter().try_for_each(|part| written.claim(format!("{name:?}"), &part.weights))?;
        // Segments that share the caller's buffer begin within it.
        let mut buffers = self.segments.iter().filter(|segment| segment.pairs.origin == 0);
        buffers.try_for_each(|segment| {
            written.claim(format!("the moments of {name:?}"), &segment.pairs.buffer)
        })
    }
}
