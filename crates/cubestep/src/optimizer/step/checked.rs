//! Checks one step's gradients and lent weights, and finds the allocations that they lie in.

use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::gradients::Given;
use crate::check;
use crate::error::{Checked, ErrorKind};
use crate::optimizer::store::Parts;
use crate::plan::segment::Location;
use crate::runtime::{Buffer, DisjointRanges, Quoted, operand};
use crate::tensor::Holder;

/// Where a step's buffers lie. Allocations are numbered: first those that the optimizer keeps, then those of
/// the lent weights that are updated, then the rest. So two steps whose buffers lie alike have equal locations.
#[derive(Clone, PartialEq, Eq)]
pub(in crate::optimizer) struct Locations {
    pub grads: Vec<Option<Location>>,
    /// Empty if no weights are lent.
    pub lent: Vec<Option<Location>>,
    /// The allocations below this number hold weights.
    pub of_weights: usize,
}

/// Gradients that fit their parts, and that overlap nothing that the step writes.
pub(in crate::optimizer) struct CheckedGrads {
    pub locations: Locations,
    /// A view of each allocation that the optimizer does not keep.
    pub allocations: Vec<Buffer>,
}

struct Numbering<'a> {
    parts: &'a Parts,
    numbers: FxHashMap<usize, usize>,
    views: Vec<Buffer>,
}

impl Numbering<'_> {
    fn next(&self) -> usize {
        self.parts.allocations.len() + self.views.len()
    }

    fn locate(&mut self, buffer: &Buffer) -> Location {
        let next = self.next();
        let allocation = self
            .parts
            .number_of(buffer)
            .unwrap_or_else(|| *self.numbers.entry(buffer.allocation().id()).or_insert(next));
        self.views.extend((allocation == next).then(|| buffer.clone()));
        Location { allocation, offset: buffer.offset(), dtype: buffer.dtype() }
    }
}

impl CheckedGrads {
    pub fn new(given: &Given, parts: &Parts) -> Checked<Self> {
        let room = given.grads.len() + given.lent.len();
        let numbers = FxHashMap::with_capacity_and_hasher(room, FxBuildHasher);
        let mut numbering = Numbering { parts, numbers, views: Vec::with_capacity(room) };

        let mut lent_ranges = DisjointRanges::default();
        let with_grads = parts.list.iter().zip(&given.lent).zip(&given.grads);
        let lent = with_grads.map(|((part, &weights), grad)| {
            let Some(weights) = weights else { return Ok(None) };
            let name = Quoted(&part.name);
            if part.holder != Holder::Lent {
                return Err(ErrorKind::Unexpected {
                    name: format!("a pair for {name}, which is not lent,"),
                });
            }
            operand::typed(&name, weights, &parts.device, part.weights.dtype())?;
            check::length(&name, weights.len(), "the tensor", part.range.len())?;
            parts.written.avoid(&name, weights)?;
            if grad.is_none() {
                return Ok(None);
            }
            lent_ranges.claim(name, weights)?;
            Ok(Some(numbering.locate(weights)))
        });
        let mut lent = lent.collect::<Checked<Vec<_>>>()?;
        let of_weights = numbering.next();

        let mut grads = Vec::with_capacity(given.grads.len());
        for (index, (part, grad)) in parts.list.iter().zip(&given.grads).enumerate() {
            let name = format_args!("the gradient of {:?}", part.name);
            if let Some(grad) = grad {
                if part.weights.len() != part.range.len()
                    && lent.get(index).is_none_or(Option::is_none)
                {
                    return Err(ErrorKind::Missing {
                        name: format!("a buffer for the lent tensor {:?}", part.name),
                    });
                }
                operand::floats(name, grad, &parts.device)?;
                check::length(name, grad.len(), "its weights", part.range.len())?;
                parts.written.avoid(name, grad)?;
                lent_ranges.avoid(name, grad)?;
            }
            // The parts of a tensor keep one step count between them.
            let continues = index > 0 && Arc::ptr_eq(&parts.list[index - 1].name, &part.name);
            if continues && grad.is_some() != given.grads[index - 1].is_some() {
                return Err(ErrorKind::Missing { name: format!("a part of {name}") });
            }
            grads.push(grad.as_deref().map(|grad| numbering.locate(grad)));
        }
        // The weights of an idle part are only read, and only after all updates. So they may overlap other lent weights.
        for (index, weights) in given.lent.iter().enumerate() {
            if grads[index].is_none() && parts.slabs[parts.list[index].slab].format.average {
                lent[index] = weights.map(|weights| numbering.locate(weights));
            }
        }
        Ok(Self { locations: Locations { grads, lent, of_weights }, allocations: numbering.views })
    }
}
