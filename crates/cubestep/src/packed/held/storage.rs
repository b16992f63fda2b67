//! An attribute's weights and moments on the device, cut by rows where one buffer is too small.

use std::ops::Range;
use std::sync::Arc;

use super::layout::AttributeSpec;
use super::strided::Strided;
use crate::check;
use crate::dtype::DType;
use crate::error::Checked;
use crate::plan::span::pieces;
use crate::rules::MOMENTS;
use crate::runtime::{Buffer, Device, DisjointRanges};
use crate::tensor::Holder;
use crate::tensor::state::WEIGHTS;

/// A whole attribute, or some rows of an attribute that is too large for one buffer. A step takes one gradient for
/// each part.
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

    /// The part's weights, as a table of these rows alone in the attribute's layout. For lent weights, the buffer
    /// is empty.
    pub fn weights(&self) -> &Buffer {
        &self.weights
    }
}

/// The rows of one launch: they have one buffer of weights and one of moments.
pub(in crate::packed) struct RowRange {
    pub rows: Range<usize>,
    /// The index of the part that it lies in.
    pub part: usize,
    /// For lent weights, its buffer is empty.
    pub weights: Strided,
    /// Where each `m` lies. Its `v` follows it, unless the row has one `v`.
    pub pairs: Strided,
}

/// One of an attribute's three arrays.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::packed) enum SplatArray {
    Weights,
    ExpAvg,
    ExpAvgSq,
}

impl SplatArray {
    pub const ALL: [Self; 3] = [Self::Weights, Self::ExpAvg, Self::ExpAvgSq];

    pub fn name(self) -> &'static str {
        match self {
            Self::Weights => WEIGHTS,
            Self::ExpAvg => MOMENTS[0],
            Self::ExpAvgSq => MOMENTS[1],
        }
    }

    pub fn named(name: &str) -> Checked<Self> {
        check::present(
            format_args!("array {name:?}"),
            Self::ALL.into_iter().find(|array| array.name() == name),
        )
    }
}

pub(in crate::packed) struct HeldAttribute {
    pub spec: AttributeSpec,
    /// Never empty, and neither is `row_ranges`.
    pub parts: Vec<Part>,
    pub row_ranges: Vec<RowRange>,
}

/// `rows` in ranges of at most `most`. If `rows` is empty, the result is one empty range.
fn cuts(rows: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let start = rows.start;
    let empty = rows.is_empty().then_some(rows.clone());
    pieces(rows.len(), most.max(1))
        .map(move |range| start + range.start..start + range.end)
        .chain(empty)
}

impl HeldAttribute {
    /// Takes the caller's `weights` and `pairs`, whose lengths have been checked, and allocates zeros for
    /// whichever is not given.
    pub fn new(
        device: &Device,
        spec: AttributeSpec,
        rows: usize,
        weights: Option<&Buffer>,
        pairs: Option<&Buffer>,
    ) -> Checked<Self> {
        spec.check_rows(rows)?;
        let width = spec.width();
        let capacity = device.limits().capacity();
        let zeros = |len| Buffer::zeroed(device, DType::F32, len);
        let stand_in = (spec.holder == Holder::Lent).then(|| zeros(0)).transpose()?;
        let weights = stand_in.as_ref().or(weights);
        let (in_row, (columns, item)) = (spec.moments_in_row(), spec.moment_columns());
        let most = |given: Option<&Buffer>, row: usize| given.map_or(capacity / row, |_| rows);
        let numbers = weights.map_or(spec.pitch(), |_| 0) + pairs.map_or(in_row, |_| 0);
        device.check_room(rows as u64 * (numbers * size_of::<f32>()) as u64)?;
        let mut parts = Vec::new();
        let mut row_ranges = Vec::new();
        for part_rows in cuts(0..rows, most(weights, spec.pitch())) {
            let buffer =
                weights.cloned().map_or_else(|| zeros(part_rows.len() * spec.pitch()), Ok)?;
            let view = Strided::new(buffer.clone(), spec.layout, part_rows.len(), width, 1);
            for own in cuts(part_rows.clone(), most(pairs, in_row)) {
                let table = |buffer, rows| Strided::new(buffer, spec.dense(), rows, columns, item);
                let pairs = match pairs {
                    Some(all) => table(all.clone(), rows).at(own.start, 0),
                    None => table(zeros(own.len() * in_row)?, own.len()),
                };
                let weights = view.at(own.start - part_rows.start, 0);
                row_ranges.push(RowRange { rows: own, part: parts.len(), weights, pairs });
            }
            parts.push(Part { name: spec.name.clone(), rows: part_rows, weights: buffer });
        }
        Ok(Self { spec, parts, row_ranges })
    }

    /// Whether the optimizer holds `array`. It holds no lent weights.
    pub fn has(&self, array: SplatArray) -> bool {
        array != SplatArray::Weights || self.spec.holder != Holder::Lent
    }

    pub fn check_has(&self, array: SplatArray) -> Checked {
        let name = format_args!("a buffer for the lent attribute {:?}", self.spec.name);
        check::present(name, self.has(array).then_some(()))
    }

    /// The columns of an array.
    pub fn width(&self, array: SplatArray) -> usize {
        if array == SplatArray::ExpAvgSq && self.spec.has_row_moment {
            1
        } else {
            self.spec.width()
        }
    }

    /// Where an array that the optimizer [holds](Self::has) lies in one of the row ranges.
    pub fn view(&self, array: SplatArray, row_range: &RowRange) -> Strided {
        assert!(self.has(array));
        match array {
            SplatArray::Weights => row_range.weights.clone(),
            SplatArray::ExpAvg => row_range.pairs.clone(),
            SplatArray::ExpAvgSq if self.spec.has_row_moment => {
                row_range.pairs.at(0, self.spec.width())
            }
            SplatArray::ExpAvgSq => row_range.pairs.shifted(1),
        }
    }

    pub fn device(&self) -> &Device {
        self.parts[0].weights.device()
    }

    /// Adds the buffers that a step writes to `written`. It is an error if they overlap a range that is there.
    pub fn claim(&self, written: &mut DisjointRanges) -> Checked {
        let name = &self.spec.name;
        self.parts.iter().try_for_each(|part| written.claim(format!("{name:?}"), &part.weights))?;
        // Row ranges may share the caller's buffer. Only the first has origin 0, so the buffer is claimed once.
        let mut buffers = self.row_ranges.iter().filter(|row_range| row_range.pairs.origin == 0);
        buffers.try_for_each(|row_range| {
            written.claim(format!("the moments of {name:?}"), &row_range.pairs.buffer)
        })
    }
}
