//! Adds tensors: they are checked, cut into parts, placed in slabs, and given their first values.

use std::collections::HashMap;
use std::ops::Range;

use cubestep_kernels::step::layout::factor;

use super::array::HeldArray;
use super::new_tensor::{NewTensor, Seat};
use super::parameter::{InitialWeights, Parameter};
use super::parts::Part;
use super::slab::StateSlab;
use super::tensors::{SlabKind, Store};
use crate::check;
use crate::error::{Checked, ErrorKind};
use crate::optimizer::settings::GroupList;
use crate::plan::segment::SurveyPlace;
use crate::plan::slab::{SlabLayout, SlabOffsets, SlabSize};
use crate::recipe::Options;
use crate::runtime::{DisjointRanges, Quoted, check_host_room, operand};
use crate::tensor::state::Role;

/// The most tensors in an optimizer.
pub const MAX_TENSORS: usize = 100_000;

/// The most parts in an optimizer. Only a device with very small buffers comes near it.
const MAX_PARTS: u64 = 1 << 20;

/// A call of `add` with up to this many elements is *small*. It uses the spare room in the slabs of earlier small
/// calls.
const SMALL_CALL: usize = 1 << 20;

/// A slab that this call puts parts in.
struct Target {
    kind: SlabKind,
    layout: SlabLayout,
    /// Its index, if it is allocated already.
    existing: Option<usize>,
    /// The first of the call's tensors that lies in this slab.
    tensor: usize,
}

/// A part that has a place.
struct Placed {
    tensor: usize,
    /// The part's elements, counted from the start of the parameter.
    elements: Range<usize>,
    target: usize,
    offsets: SlabOffsets,
}

impl NewTensor<'_> {
    /// The part at `placed` in `slab`, with its first values written.
    fn start(
        &self,
        placed: Placed,
        (index, slab): (usize, &StateSlab),
        survey: Option<SurveyPlace>,
        options: &Options,
    ) -> Checked<Part> {
        let (schema, Placed { elements, offsets, .. }) = (&self.schema, placed);
        let weights_array = schema.array_with(Role::Weights).expect("every tensor has weights");
        let weights = match &self.parameter.source {
            InitialWeights::Adopted(weights) => weights.clone(),
            InitialWeights::Lent(_) => slab.view(weights_array, &offsets, 0),
            InitialWeights::Values(_) | InitialWeights::Zeros(_) => {
                slab.view(weights_array, &offsets, elements.len())
            }
        };
        let part = Part {
            name: schema.name.clone(),
            range: schema.range.start + elements.start..schema.range.start + elements.end,
            weights,
            holder: self.parameter.holder(),
            slab: index,
            offsets,
            noise_key: options.noise_key(&schema.name),
            group_offset: self.group_offset,
            survey,
        };
        if let InitialWeights::Values(values) = self.parameter.source {
            HeldArray::of(schema, &part, slab, weights_array).write_f32(0, &values[elements])?;
        }
        for (array, spec) in schema.specs.iter().enumerate().filter(|(_, spec)| spec.initial != 0.0)
        {
            HeldArray::of(schema, &part, slab, array).fill(spec.initial)?;
        }
        if self.format.average {
            let word = slab.factors_of(&part.offsets, factor::CONTROLS..factor::CONTROLS + 1);
            word.copy_from(&[self.group_offset as u32])?;
        }
        Ok(part)
    }
}

impl Store {
    pub fn add(
        &mut self,
        parameters: &[Parameter],
        seats: &[Seat],
        groups: &GroupList,
        options: &Options,
    ) -> Checked {
        for parameter in parameters {
            if let Some(weights) = parameter.adopted_weights() {
                let name = Quoted(&parameter.name);
                operand::typed(name, weights, &self.parts.device, parameter.dtype)?;
            }
        }
        let tensors = NewTensor::all(parameters, seats, groups, self.parts.device.limits())?;
        self.check(&tensors)?;
        let is_small =
            tensors.iter().map(|tensor| tensor.schema.range.len()).fold(0, usize::saturating_add)
                <= SMALL_CALL;
        let (mut targets, placed) = self.place(&tensors, is_small);
        let device = &self.parts.device;
        let mut scratch = self.parts.scratch.clone();
        let surveys = placed.iter().map(|Placed { tensor, elements, .. }| {
            tensors[*tensor].count_in(&mut scratch, elements.len(), device.limits())
        });
        let surveys: Vec<_> = surveys.collect();
        scratch.allocate(device, options)?;

        let mut slabs = Vec::new();
        let mut indices = Vec::new();
        for Target { kind, layout, existing, tensor } in &mut targets {
            // A slab is closed until this call has succeeded, since a failure may leave numbers in its spare room.
            let growth = is_small.then(|| self.growth.entry(kind.clone()).or_default());
            let earlier = growth.map_or_else(SlabSize::default, |growth| {
                let open = growth.open.take().filter(|_| existing.is_none());
                if let Some(open) = open {
                    growth.closed.add(&self.parts.slabs[open].layout.used);
                }
                growth.closed.clone()
            });
            indices.push(existing.unwrap_or(self.parts.slabs.len() + slabs.len()));
            if existing.is_none() {
                layout.fix_size(&earlier);
                let NewTensor { group, format, schema, .. } = &tensors[*tensor];
                let rule = (group.kernels, group.coefficients());
                slabs.push(StateSlab::new(
                    &self.parts.device,
                    rule,
                    *format,
                    schema.specs.clone(),
                    layout.clone(),
                )?);
            }
        }
        let parts = placed.into_iter().zip(surveys).map(|(placed, survey)| {
            let old = &self.parts.slabs;
            let index = indices[placed.target];
            let slab = old.get(index).unwrap_or_else(|| &slabs[index - old.len()]);
            tensors[placed.tensor].start(placed, (index, slab), survey, options)
        });
        let parts = parts.collect::<Checked<Vec<_>>>()?;

        // Nothing fails from here on.
        self.parts.scratch = scratch;
        slabs.into_iter().for_each(|slab| self.parts.push_slab(slab));
        for (Target { kind, layout, .. }, index) in targets.into_iter().zip(indices) {
            self.parts.slabs[index].layout = layout;
            if let Some(growth) = self.growth.get_mut(&kind).filter(|_| is_small) {
                let full = growth.open.replace(index);
                if let Some(full) = full {
                    growth.closed.add(&self.parts.slabs[full].layout.used);
                }
            }
        }
        parts.into_iter().for_each(|part| self.parts.push(part));
        self.tensors.extend(tensors.into_iter().map(|tensor| tensor.schema));
        Ok(())
    }

    /// Checks `tensors` against those that the optimizer has, and against the device's room and the host's.
    fn check(&self, tensors: &[NewTensor]) -> Checked {
        let device = &self.parts.device;
        let mut written = DisjointRanges::default();
        for NewTensor { parameter, .. } in tensors {
            let name = &parameter.name;
            if self.parts.has(name) {
                return Err(ErrorKind::Duplicate { name: format!("tensor {name:?}") });
            }
            if let Some(weights) = parameter.adopted_weights() {
                let end = weights.bytes().end as u64;
                check::at_most(
                    format_args!("the end of {name:?} in bytes"),
                    end,
                    device.max_buffer_bytes(),
                )?;
                self.parts.written.avoid(Quoted(name), weights)?;
                written.claim(Quoted(name), weights)?;
            }
        }
        let bytes = |on_host: bool| {
            let arrays = tensors.iter().flat_map(NewTensor::arrays);
            let wanted = arrays.filter(|array| array.is_on_host == on_host);
            wanted.map(|array| array.bytes).fold(0, u64::saturating_add)
        };
        device.check_room(bytes(false))?;
        check_host_room(bytes(true))?;
        let cuts = tensors
            .iter()
            .map(|tensor| tensor.schema.range.len().div_ceil(device.limits().max_piece()));
        check::at_most(
            "the number of parts",
            (self.parts.list.len() + cuts.sum::<usize>()) as u64,
            MAX_PARTS,
        )
    }

    /// Cuts `tensors` into parts, and finds each a place. It allocates nothing.
    fn place(&self, tensors: &[NewTensor], is_small: bool) -> (Vec<Target>, Vec<Placed>) {
        let limits = self.parts.device.limits();
        let mut targets = Vec::<Target>::new();
        let mut latest = HashMap::new();
        let mut placed = Vec::new();
        for (index, tensor) in tensors.iter().enumerate() {
            let kind = tensor.kind();
            let specs = &tensor.schema.specs;
            for elements in tensor.cuts(limits) {
                // Any part fits an empty slab, so the loop ends once it has opened a new slab.
                let (target, offsets) = loop {
                    let last = latest.get(&kind).copied();
                    if let Some(target) = last
                        && let Some(offsets) =
                            Target::place(&mut targets[target], tensor, elements.len())
                    {
                        break (target, offsets);
                    }
                    let existing = self
                        .growth
                        .get(&kind)
                        .and_then(|growth| growth.open)
                        .filter(|_| is_small && last.is_none());
                    let fits = |slab: &usize| {
                        self.parts.slabs[*slab]
                            .layout
                            .clone()
                            .place(specs, tensor.size(elements.len()))
                            .is_some()
                    };
                    let existing = existing.filter(fits);
                    let layout = match existing {
                        Some(slab) => self.parts.slabs[slab].layout.clone(),
                        None => StateSlab::empty_layout(specs.len(), limits),
                    };
                    latest.insert(kind.clone(), targets.len());
                    targets.push(Target { kind: kind.clone(), layout, existing, tensor: index });
                };
                placed.push(Placed { tensor: index, elements, target, offsets });
            }
        }
        (targets, placed)
    }
}

impl Target {
    fn place(&mut self, tensor: &NewTensor, elements: usize) -> Option<SlabOffsets> {
        self.layout.place(&tensor.schema.specs, tensor.size(elements))
    }
}
