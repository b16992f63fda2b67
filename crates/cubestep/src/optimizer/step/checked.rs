//! Checks one step's gradients and lent weights, and finds the allocations that they lie in.

use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::gradients::Given;
use crate::check;
use crate::dtype::DType;
use crate::error::{Checked, ErrorKind};
use crate::optimizer::store::Parts;
use crate::plan::segment::Location;
use crate::runtime::{Buffer, MemoryKey, Quoted, SortedRanges, operand};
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
pub(in crate::optimizer) struct CheckedGrads<'a> {
    pub locations: Locations,
    /// A view of each allocation that the optimizer does not keep.
    pub allocations: Vec<&'a Buffer>,
}

struct Numbering<'a, 'parts> {
    parts: &'parts Parts,
    numbers: FxHashMap<usize, usize>,
    views: Vec<&'a Buffer>,
    /// The position of each view among the [buffers](Given::buffers) that were given.
    positions: Vec<usize>,
}

impl<'a> Numbering<'a, '_> {
    fn next(&self) -> usize {
        self.parts.allocations.len() + self.views.len()
    }

    fn locate(&mut self, buffer: &'a Buffer, position: usize) -> Location {
        let next = self.next();
        let allocation = self
            .parts
            .number_of(buffer)
            .unwrap_or_else(|| *self.numbers.entry(buffer.allocation().id()).or_insert(next));
        if allocation == next {
            self.views.push(buffer);
            self.positions.push(position);
        }
        Location { allocation, offset: buffer.offset(), dtype: buffer.dtype() }
    }
}

/// A buffer's memory, offset, length and type.
type Identity = (MemoryKey, usize, usize, DType);

fn identities<'a>(given: &'a Given, parts: &'a Parts) -> impl Iterator<Item = Option<Identity>> {
    let identity =
        |own: &Buffer| (own.memory_key(&parts.device), own.offset(), own.len(), own.dtype());
    given.buffers().map(move |buffer| buffer.map(identity))
}

/// The last buffers that passed the checks. Most loops give each step the same memory, and the checks are about half
/// of the host's work for each buffer.
#[derive(Default)]
pub(super) struct LastChecked(Option<Remembered>);

struct Remembered {
    identities: Vec<Option<Identity>>,
    locations: Locations,
    positions: Vec<usize>,
}

impl LastChecked {
    /// [`CheckedGrads::new`]. The parts must be the same at each call, or more.
    pub fn check<'a>(&mut self, given: &'a Given, parts: &Parts) -> Checked<CheckedGrads<'a>> {
        let is_same = |last: &&Remembered| {
            last.locations.grads.len() == given.grads.len()
                && identities(given, parts).eq(last.identities.iter().copied())
        };
        if let Some(Remembered { locations, positions, .. }) = self.0.as_ref().filter(is_same) {
            let buffers: Vec<_> = given.buffers().collect();
            let allocations = positions.iter().filter_map(|&position| buffers[position]);
            return Ok(CheckedGrads {
                locations: locations.clone(),
                allocations: allocations.collect(),
            });
        }
        let (checked, positions) = CheckedGrads::with_positions(given, parts)?;
        let identities = identities(given, parts).collect();
        self.0 = Some(Remembered { identities, locations: checked.locations.clone(), positions });
        Ok(checked)
    }
}

impl<'a> CheckedGrads<'a> {
    pub fn new(given: &'a Given, parts: &Parts) -> Checked<Self> {
        Ok(Self::with_positions(given, parts)?.0)
    }

    /// Also returns where each of the allocations' views is among the buffers that were given.
    fn with_positions(given: &'a Given, parts: &Parts) -> Checked<(Self, Vec<usize>)> {
        let first_lent = given.grads.len();
        let room = given.grads.len() + given.lent.len();
        let numbers = FxHashMap::with_capacity_and_hasher(room, FxBuildHasher);
        let mut numbering = Numbering {
            parts,
            numbers,
            views: Vec::with_capacity(room),
            positions: Vec::with_capacity(room),
        };

        let mut updated = Vec::with_capacity(given.lent.len());
        let with_grads = parts.list.iter().zip(&given.lent).zip(&given.grads);
        let lent = with_grads.enumerate().map(|(index, ((part, &weights), grad))| {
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
            updated.push((name, weights));
            Ok(Some(numbering.locate(weights, first_lent + index)))
        });
        let mut lent = lent.collect::<Checked<Vec<_>>>()?;
        let of_weights = numbering.next();
        let lent_ranges = SortedRanges::new(updated.into_iter())?;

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
            grads.push(grad.as_deref().map(|grad| numbering.locate(grad, index)));
        }
        // The weights of an idle part are only read, and only after all updates. So they may overlap other lent weights.
        for (index, weights) in given.lent.iter().enumerate() {
            if grads[index].is_none() && parts.slabs[parts.list[index].slab].format.average {
                lent[index] = weights.map(|weights| numbering.locate(weights, first_lent + index));
            }
        }
        let locations = Locations { grads, lent, of_weights };
        Ok((Self { locations, allocations: numbering.views }, numbering.positions))
    }
}
