//! The buffers that a step writes, and the gradients that are matched with them.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::bank::{Bank, Seat};
use super::schedule::Schedule;
use super::table::{At, Entry, Kind};
use crate::error::{Checked, ErrorKind};
use crate::written::{Quoted, Written};
use crate::{Buffer, Device, check};

/// What a step takes one gradient for: a tensor, or a piece of one that is too large for one buffer.
#[derive(Clone, Debug)]
pub struct Part {
    pub(super) name: Arc<str>,
    pub(super) range: Range<usize>,
    pub(super) weights: Buffer,
    pub(super) bank: usize,
    pub(super) seat: Seat,
    /// The key of its tensor's noise.
    pub(super) key: u64,
    /// Where its group's values begin among the step's inputs.
    pub(super) group_offset: usize,
}

impl Part {
    /// The tensor's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The tensor's elements that this part covers.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// The weights of those elements. If they are [lent](crate::Parameter::lent), it is empty.
    pub fn weights(&self) -> &Buffer {
        &self.weights
    }
}

/// Numbers allocations in the order in which they are first seen, and keeps a view of each.
struct Numbering<T> {
    numbers: FxHashMap<usize, usize>,
    views: Vec<T>,
}

impl<T: std::borrow::Borrow<Buffer>> Numbering<T> {
    fn with_capacity(capacity: usize) -> Self {
        Self {
            numbers: FxHashMap::with_capacity_and_hasher(capacity, Default::default()),
            views: Vec::with_capacity(capacity),
        }
    }

    fn locate(&mut self, buffer: T) -> At {
        let view = buffer.borrow();
        let (id, offset, dtype) = (view.allocation().id(), view.offset(), view.dtype());
        let allocation = *self.numbers.entry(id).or_insert_with(|| {
            self.views.push(buffer);
            self.views.len() - 1
        });
        At { allocation, offset, dtype }
    }
}

pub(super) struct Parts {
    device: Device,
    list: Vec<Part>,
    /// Where each part's weights lie among `allocations`.
    places: Vec<Option<At>>,
    allocations: Numbering<Buffer>,
    written: Written,
    /// The last schedule. It holds for as long as new gradients lie as the last ones did.
    schedule: Option<Arc<Schedule>>,
}

/// One step's gradients, checked, and the schedule that fits them.
pub(super) struct Routed<'a> {
    pub schedule: Arc<Schedule>,
    /// A view of each allocation that they lie in, as the schedule numbers them.
    pub grads: Vec<&'a Buffer>,
    /// The same for the weights, if they are lent.
    pub lent: Option<Vec<&'a Buffer>>,
}

/// The weights that are lent to one step.
struct Lent<'a> {
    places: Vec<Option<At>>,
    allocations: Numbering<&'a Buffer>,
    written: Written<Quoted>,
}

impl Parts {
    /// No parts yet. A step also writes `loss_scale`.
    pub fn new(device: &Device, loss_scale: Option<&Buffer>) -> Self {
        let mut written = Written::default();
        loss_scale.into_iter().for_each(|scale| written.insert("the loss scale".into(), scale));
        Self {
            device: device.clone(),
            list: Vec::new(),
            places: Vec::new(),
            allocations: Numbering::with_capacity(0),
            written,
            schedule: None,
        }
    }

    pub fn list(&self) -> &[Part] {
        &self.list
    }

    /// A view of each allocation that weights lie in.
    pub fn allocations(&self) -> &[Buffer] {
        &self.allocations.views
    }

    pub fn written(&self) -> &Written {
        &self.written
    }

    pub fn extend(&mut self, parts: impl IntoIterator<Item = Part>) {
        for part in parts {
            self.written.insert(format!("{:?}", part.name), &part.weights);
            self.places.push(Some(self.allocations.locate(part.weights.clone())));
            self.list.push(part);
        }
    }

    pub fn schedule(&self) -> Option<&Schedule> {
        self.schedule.as_deref()
    }

    /// Makes the next step plan afresh, so that its schedule is not the one that is out.
    pub fn forget_schedule(&mut self) {
        self.schedule = None;
    }

    /// Checks one gradient, or none, for each part.
    pub fn route<'a>(
        &mut self,
        grads: impl IntoIterator<Item = impl Into<Option<&'a Buffer>>>,
        banks: &[Bank],
    ) -> Checked<Routed<'a>> {
        let grads: Vec<_> =
            grads.into_iter().take(2 * self.list.len() + 1).map(Into::into).collect();
        check::length("the list of gradients", grads.len(), "the list of parts", self.list.len())?;
        let mut given = self.list.iter().zip(&grads).filter(|(_, grad)| grad.is_some());
        if let Some((part, _)) = given.find(|(part, _)| part.weights.len() != part.range.len()) {
            return Err(ErrorKind::Missing {
                name: format!("a buffer for the lent tensor {:?}", part.name),
            });
        }
        self.route_checked(None, &grads, banks)
    }

    /// The same, with `weights` for each part that has a gradient.
    pub fn route_lent<'a>(
        &mut self,
        weights: &[Option<&'a Buffer>],
        grads: &[Option<&'a Buffer>],
        banks: &[Bank],
    ) -> Checked<Routed<'a>> {
        let mut lent = Lent {
            places: Vec::new(),
            allocations: Numbering::with_capacity(weights.len()),
            written: Written::default(),
        };
        for (part, &weights) in self.list.iter().zip(weights) {
            let name = Quoted(part.name.clone());
            if let Some(weights) = weights {
                check::operand(&name, weights, &self.device, part.weights.dtype())?;
                check::length(&name, weights.len(), "the tensor", part.range.len())?;
                self.written.avoid(&name, weights)?;
                lent.written.claim(name, weights)?;
            }
            lent.places.push(weights.map(|weights| lent.allocations.locate(weights)));
        }
        self.route_checked(Some(lent), grads, banks)
    }

    fn route_checked<'a>(
        &mut self,
        lent: Option<Lent<'a>>,
        grads: &[Option<&'a Buffer>],
        banks: &[Bank],
    ) -> Checked<Routed<'a>> {
        let mut numbering = Numbering::with_capacity(grads.len());
        let mut places = Vec::with_capacity(grads.len());
        for (index, (part, &grad)) in self.list.iter().zip(grads).enumerate() {
            let name = format_args!("the gradient of {:?}", part.name);
            if let Some(grad) = grad {
                check::floats(name, grad, &self.device)?;
                check::length(name, grad.len(), "its weights", part.range.len())?;
                self.written.avoid(name, grad)?;
                lent.iter().try_for_each(|lent| lent.written.avoid(name, grad))?;
            }
            // The parts of a tensor keep one step count between them.
            let continues = index > 0 && Arc::ptr_eq(&self.list[index - 1].name, &part.name);
            if continues && grad.is_some() != grads[index - 1].is_some() {
                return Err(ErrorKind::Missing { name: format!("a part of {name}") });
            }
            places.push(grad.map(|grad| numbering.locate(grad)));
        }

        let weights = lent.as_ref().map_or(&self.places, |lent| &lent.places);
        let schedule = match &self.schedule {
            Some(schedule) if schedule.grads == places && schedule.weights == *weights => {
                schedule.clone()
            }
            _ => {
                let entries = self.entries(weights, &places, banks);
                Arc::new(Schedule::new(&self.device, entries, weights.clone(), places)?)
            }
        };
        self.schedule = Some(schedule.clone());
        Ok(Routed {
            schedule,
            grads: numbering.views,
            lent: lent.map(|lent| lent.allocations.views),
        })
    }

    fn entries(&self, weights: &[Option<At>], grads: &[Option<At>], banks: &[Bank]) -> Vec<Entry> {
        let parts = self.list.iter().zip(weights).zip(grads).enumerate();
        let entries = parts.filter_map(|(id, ((part, &weights), &grad))| {
            let (bank, weights, grad) = (&banks[part.bank], weights?, grad?);
            // The optimizer pads its own weights, so no two of them share a word.
            let padded = part.weights.overlaps(&bank.weights);
            let ragged = !padded && weights.dtype.is_ragged(weights.offset, part.range.len());
            Some(Entry {
                id,
                kind: Kind {
                    bank: part.bank,
                    formats: bank.encoding.formats(grad.dtype.format()),
                    ragged,
                },
                arrays: bank.arrays.len(),
                seat: part.seat,
                group_offset: part.group_offset,
                key: part.key,
                elements: part.range.clone(),
                weights,
                grad,
            })
        });
        entries.collect()
    }
}
