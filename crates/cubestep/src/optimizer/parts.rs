//! The buffers that a step writes, and the gradients that are matched with them.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::schedule::Schedule;
use super::table::{At, Entry};
use crate::error::{Checked, ErrorKind};
use crate::written::Written;
use crate::{Buffer, Device, check};

/// What a step takes one gradient for: a tensor, or a piece of one that is too large for one buffer.
#[derive(Clone, Debug)]
pub struct Part {
    pub(super) name: Arc<str>,
    pub(super) range: Range<usize>,
    pub(super) weights: Buffer,
    pub(super) bank: usize,
    /// Among the bank's parts.
    pub(super) index: usize,
    pub(super) state_offset: usize,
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

    /// The part's elements in its bank's state arrays.
    pub(super) fn state_range(&self) -> Range<usize> {
        self.state_offset..self.state_offset + self.range.len()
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
        let (id, offset) = (buffer.borrow().allocation().id(), buffer.borrow().offset());
        let allocation = *self.numbers.entry(id).or_insert_with(|| {
            self.views.push(buffer);
            self.views.len() - 1
        });
        At { allocation, offset }
    }
}

pub(super) struct Parts {
    device: Device,
    list: Vec<Part>,
    /// Where each part's weights lie among `allocations`.
    places: Vec<At>,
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
            self.places.push(self.allocations.locate(part.weights.clone()));
            self.list.push(part);
        }
    }

    /// These parts, with `weights` in place of theirs wherever there are some.
    pub fn lending(&self, weights: &[Option<&Buffer>], loss_scale: &Buffer) -> Checked<Self> {
        let mut lending = Self::new(&self.device, Some(loss_scale));
        for (part, weights) in self.list.iter().zip(weights) {
            if let Some(weights) = weights {
                let name = format_args!("{:?}", part.name);
                check::operand(name, weights, &self.device)?;
                check::length(name, weights.len(), "the tensor", part.range.len())?;
            }
            let weights = weights.unwrap_or(&part.weights).clone();
            lending.written.avoid(format_args!("{:?}", part.name), &weights)?;
            lending.extend([Part { weights, ..part.clone() }]);
        }
        lending.schedule = self.schedule.clone();
        Ok(lending)
    }

    /// Takes over the last schedule of `other`, which [`lending`](Self::lending) made.
    pub fn keep_schedule(&mut self, other: Self) {
        self.schedule = other.schedule;
    }

    /// Makes the next step plan afresh, so that its schedule is not the one that is out.
    pub fn forget_schedule(&mut self) {
        self.schedule = None;
    }

    /// Checks one gradient, or none, for each part. `states` counts each bank's state arrays.
    pub fn route<'a>(
        &mut self,
        grads: impl IntoIterator<Item = impl Into<Option<&'a Buffer>>>,
        states: impl Fn(usize) -> usize,
    ) -> Checked<Routed<'a>> {
        let grads: Vec<_> =
            grads.into_iter().take(2 * self.list.len() + 1).map(Into::into).collect();
        check::length("the list of gradients", grads.len(), "the list of parts", self.list.len())?;

        let mut numbering = Numbering::with_capacity(grads.len());
        let mut places = Vec::with_capacity(grads.len());
        for (index, (part, &grad)) in self.list.iter().zip(&grads).enumerate() {
            let name = format_args!("the gradient of {:?}", part.name);
            if let Some(grad) = grad {
                check::operand(name, grad, &self.device)?;
                check::length(name, grad.len(), "its weights", part.weights.len())?;
                // They differ where weights are to be lent, and have not been.
                check::length(name, grad.len(), "its tensor", part.range.len())?;
                self.written.avoid(name, grad)?;
            }
            // The parts of a tensor keep one step count between them.
            let continues = index > 0 && Arc::ptr_eq(&self.list[index - 1].name, &part.name);
            if continues && grad.is_some() != grads[index - 1].is_some() {
                return Err(ErrorKind::Missing { name: format!("a part of {name}") });
            }
            places.push(grad.map(|grad| numbering.locate(grad)));
        }

        let schedule = match &self.schedule {
            Some(schedule) if schedule.grads == places && schedule.weights == self.places => {
                schedule.clone()
            }
            _ => {
                let entries = self.entries(&places, states);
                Arc::new(Schedule::new(&self.device, entries, self.places.clone(), places)?)
            }
        };
        self.schedule = Some(schedule.clone());
        Ok(Routed { schedule, grads: numbering.views })
    }

    fn entries(&self, grads: &[Option<At>], states: impl Fn(usize) -> usize) -> Vec<Entry> {
        let parts = self.list.iter().zip(&self.places).zip(grads).enumerate();
        let entries = parts.filter_map(|(id, ((part, &weights), &grad))| {
            Some(Entry {
                id,
                bank: part.bank,
                states: states(part.bank),
                index: part.index,
                group_offset: part.group_offset,
                len: part.range.len(),
                weights,
                grad: grad?,
                state_offset: part.state_offset,
            })
        });
        entries.collect()
    }
}
