//! The registry of all that a step writes: the parts, their slabs, and the allocations of their weights.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::scratch::Scratch;
use super::slab::StateSlab;
use crate::check;
use crate::error::{Checked, ErrorKind};
use crate::plan::segment::{Location, SurveyPlace};
use crate::plan::slab::SlabOffsets;
use crate::runtime::{Buffer, Device, DisjointRanges};
use crate::tensor::Holder;
use crate::tensor::state::Role;

/// A whole tensor, or a piece of a tensor that is too large for one buffer. A step takes one gradient for each
/// part.
#[derive(Clone, Debug)]
pub struct Part {
    pub(in crate::optimizer) name: Arc<str>,
    pub(in crate::optimizer) range: Range<usize>,
    pub(in crate::optimizer) weights: Buffer,
    pub(in crate::optimizer) holder: Holder,
    pub(in crate::optimizer) slab: usize,
    pub(in crate::optimizer) offsets: SlabOffsets,
    pub(in crate::optimizer) noise_key: u64,
    /// Where its group's values begin among the controls.
    pub(in crate::optimizer) group_offset: usize,
    pub(in crate::optimizer) survey: Option<SurveyPlace>,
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

    /// The weights of those elements. If they are [lent](crate::Parameter::lent), the buffer is empty.
    pub fn weights(&self) -> &Buffer {
        &self.weights
    }
}

/// One tensor of one optimizer, from [`Optimizer::id`](crate::Optimizer::id). It saves a step from looking
/// the tensor up by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorId {
    optimizer: u64,
    index: usize,
}

pub(in crate::optimizer) struct Parts {
    pub device: Device,
    /// The identity of the optimizer.
    pub owner: u64,
    pub list: Vec<Part>,
    pub slabs: Vec<StateSlab>,
    pub scratch: Scratch,
    /// The parts of each tensor.
    pub of_tensors: Vec<Range<usize>>,
    /// Where each part's weights lie among `allocations`.
    pub locations: Vec<Location>,
    /// A view of each allocation that those weights lie in.
    pub allocations: Vec<Buffer>,
    /// All the memory that a step writes, apart from lent weights.
    pub written: DisjointRanges,
    numbers: FxHashMap<usize, usize>,
    indices: HashMap<Arc<str>, usize>,
}

impl Parts {
    pub fn new(device: &Device, owner: u64) -> Self {
        Self {
            device: device.clone(),
            owner,
            list: Vec::new(),
            slabs: Vec::new(),
            scratch: Scratch::default(),
            of_tensors: Vec::new(),
            locations: Vec::new(),
            allocations: Vec::new(),
            written: DisjointRanges::default(),
            numbers: FxHashMap::default(),
            indices: HashMap::new(),
        }
    }

    /// Allocates the work memory again, if it has been released.
    pub fn restore_work_memory(&mut self) -> Checked {
        let Scratch { work, memory, .. } = &self.scratch;
        if memory.is_none() && work.room.bytes() > 0 {
            self.scratch.memory = Some(self.scratch.work_memory(&self.device, work.room)?);
        }
        Ok(())
    }

    pub fn push_slab(&mut self, slab: StateSlab) {
        for array in slab.arrays_where(|spec| spec.role != Role::Weights) {
            self.written.insert("the optimizer's state".into(), array);
        }
        self.slabs.push(slab);
    }

    /// Registers a part. The parts of one tensor come in a row, and share the pointer to their name.
    pub fn push(&mut self, part: Part) {
        let index = self.list.len();
        let weights = &part.weights;
        match (self.list.last(), self.of_tensors.last_mut()) {
            (Some(last), Some(range)) if Arc::ptr_eq(&last.name, &part.name) => range.end += 1,
            _ => {
                self.indices.insert(part.name.clone(), self.of_tensors.len());
                self.of_tensors.push(index..index + 1);
            }
        }
        self.written.insert(format!("{:?}", part.name), weights);
        let allocation = *self.numbers.entry(weights.allocation().id()).or_insert_with(|| {
            self.allocations.push(weights.clone());
            self.allocations.len() - 1
        });
        self.locations.push(Location {
            allocation,
            offset: weights.offset(),
            dtype: weights.dtype(),
        });
        self.list.push(part);
    }

    pub fn rename(&mut self, tensor: usize, name: &Arc<str>, noise_key: u64) {
        let parts = &mut self.list[self.of_tensors[tensor].clone()];
        self.indices.remove(&parts[0].name);
        self.indices.insert(name.clone(), tensor);
        parts.iter_mut().for_each(|part| (part.name, part.noise_key) = (name.clone(), noise_key));
    }

    /// The number of `buffer`'s allocation, if it is one of `allocations`.
    pub fn number_of(&self, buffer: &Buffer) -> Option<usize> {
        self.numbers.get(&buffer.allocation().id()).copied()
    }

    pub fn has(&self, tensor: &str) -> bool {
        self.indices.contains_key(tensor)
    }

    pub fn index_of(&self, tensor: &str) -> Checked<usize> {
        check::present(format_args!("tensor {tensor:?}"), self.indices.get(tensor).copied())
    }

    pub fn id_of(&self, tensor: &str) -> Checked<TensorId> {
        Ok(TensorId { optimizer: self.owner, index: self.index_of(tensor)? })
    }

    pub fn index_of_id(&self, id: TensorId) -> Checked<usize> {
        match id.optimizer == self.owner && id.index < self.of_tensors.len() {
            true => Ok(id.index),
            false => {
                Err(ErrorKind::Unexpected { name: "the id of a tensor that is not here".into() })
            }
        }
    }

    pub fn of_tensor(&self, index: usize) -> &[Part] {
        &self.list[self.of_tensors[index].clone()]
    }
}
