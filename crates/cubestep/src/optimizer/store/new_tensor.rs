//! A tensor that is to be added, and the memory that it will need. Nothing here touches a device.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use super::parameter::Parameter;
use super::scratch::Scratch;
use super::slab::bound_arrays;
use super::tensors::SlabKind;
use crate::check;
use crate::dtype::DType;
use crate::error::{Checked, ErrorKind};
use crate::optimizer::settings::GroupList;
use crate::plan::batch::check_bindings;
use crate::plan::limits::Limits;
use crate::plan::rounds::Matrices;
use crate::plan::segment::SurveyPlace;
use crate::plan::slab::{LINE, PartSize};
use crate::plan::span::pieces;
use crate::rules::{Group, Precision};
use crate::runtime::{Buffer, Quoted};
use crate::tensor::state::{Role, StateSpec, TensorFormat};
use crate::tensor::{Holder, MatrixLayout, TensorSchema};

/// What a new tensor is trained with.
pub(in crate::optimizer) struct Seat {
    /// The index of the tensor's row among those of the groups.
    pub row: usize,
    pub precision: Precision,
    pub layout: MatrixLayout,
}

/// A tensor that has been checked.
pub(in crate::optimizer) struct NewTensor<'a> {
    pub(super) parameter: &'a Parameter<'a>,
    pub(super) schema: TensorSchema,
    pub(super) group: &'a Group,
    pub(super) group_offset: usize,
    pub(super) format: TensorFormat,
    /// What its rule iterates, if that is Muon.
    matrices: Option<Matrices>,
}

/// The room that one array of a tensor takes.
pub(in crate::optimizer) struct ArraySize {
    pub role: Role,
    pub is_on_host: bool,
    pub bytes: u64,
}

/// The specs that tensors share, by their group's index, their format, and whether they are factored and are stacks.
type SharedSpecs = HashMap<(usize, TensorFormat, bool, bool), Arc<[StateSpec]>>;

impl<'a> NewTensor<'a> {
    /// Checks each of `parameters` by itself, and that their names differ.
    pub fn all(
        parameters: &'a [Parameter<'a>],
        seats: &[Seat],
        groups: &'a GroupList,
        limits: &Limits,
    ) -> Checked<Vec<Self>> {
        let mut names = HashSet::new();
        let mut specs = SharedSpecs::new();
        let tensors = parameters.iter().zip(seats).map(|(parameter, seat)| {
            let name = &parameter.name;
            check::name("a tensor's name", name)?;
            if !names.insert(name) {
                return Err(ErrorKind::Duplicate { name: format!("tensor {name:?}") });
            }
            Self::new(parameter, seat, groups, limits, &mut specs)
        });
        tensors.collect()
    }

    fn new(
        parameter: &'a Parameter<'a>,
        seat: &Seat,
        groups: &'a GroupList,
        limits: &Limits,
        specs: &mut SharedSpecs,
    ) -> Checked<Self> {
        let name = &parameter.name;
        check::float_type(Quoted(name), parameter.dtype)?;
        let row = &groups.rows[seat.row];
        let group = &groups.list[row.group];
        if parameter.holder() != Holder::Owned || group.needs_one_part {
            // Such a tensor cannot be cut, and its state or its gradient may be f32.
            let bytes = (parameter.len() as u64).saturating_mul(size_of::<f32>() as u64);
            let size = format_args!("the size of {name:?} in bytes, as f32,");
            check::at_most(size, bytes, limits.max_buffer_bytes)?;
        }
        let (range, total) = parameter.elements()?;
        if group.needs_whole_tensors() && !range.is_empty() && range.len() != total {
            let second = format!("the rule {:?}, which needs whole tensors", group.rule);
            return Err(ErrorKind::Combination { first: format!("a shard of {name:?}"), second });
        }
        let is_factored = group.is_factored(name, parameter.shape.as_deref())?;
        let iterated = group.kernels.id.iteration.zip(parameter.shape.as_deref());
        let matrices = iterated
            .map(|(iteration, shape)| Matrices::of(name, shape, &seat.layout, &iteration, limits));
        let matrices = matrices.transpose()?;
        let rank = iterated.map(|(_, shape)| shape.len());
        let layout = rank.map_or_else(MatrixLayout::default, |rank| seat.layout.settled(rank));
        let format = TensorFormat {
            average: groups.average_of(row).is_some(),
            on_host: seat.precision.is_on_host() && !limits.is_cpu,
            ..group.format_of(seat.precision, parameter.dtype, total, is_factored)
        };
        let specs = specs
            .entry((row.group, format, is_factored, layout.is_stack()))
            .or_insert_with(|| group.specs(format, is_factored, layout.is_stack()));
        check_bindings(bound_arrays(specs, group.kernels.id), limits)?;
        let schema = TensorSchema {
            name: name.clone(),
            group: group.name.clone(),
            range,
            total,
            shape: parameter.shape.clone(),
            layout,
            holder: if parameter.is_saved { Holder::Owned } else { parameter.holder() },
            specs: Arc::clone(specs),
        };
        if schema.has_split_master() && parameter.dtype == DType::F16 {
            return Err(ErrorKind::Combination {
                first: format!("{name:?}, whose f16 weights are no half of an f32,"),
                second: "a split master; use bf16, or `Rounding::MasterWeights`".into(),
            });
        }
        Ok(Self { parameter, schema, group, group_offset: row.offset, format, matrices })
    }

    pub(super) fn size(&self, elements: usize) -> PartSize<'_> {
        let offset = self
            .parameter
            .adopted_weights()
            .filter(|_| self.format.is_f32())
            .map_or(0, Buffer::offset);
        PartSize {
            elements,
            shape: self.schema.shape.as_deref(),
            owns_weights: self.parameter.holder() == Holder::Owned,
            shift: offset % LINE,
        }
    }

    pub(super) fn kind(&self) -> SlabKind {
        SlabKind {
            kernels: self.group.kernels.id,
            coefficients: self.group.coefficients(),
            format: self.format,
            extents: self.schema.specs.iter().map(|spec| spec.extent).collect(),
        }
    }

    /// The elements of each part, counted from the start of the parameter.
    pub fn cuts(&self, limits: &Limits) -> Vec<Range<usize>> {
        let len = self.schema.range.len();
        match len <= limits.capacity() {
            true => std::iter::once(0..len).collect(),
            false => pieces(len, limits.max_piece()).collect(),
        }
    }

    /// The room of each array, with the padding up to the next tensor.
    pub fn arrays(&self) -> impl Iterator<Item = ArraySize> {
        let size = self.size(self.schema.range.len());
        self.schema.specs.iter().map(move |spec| ArraySize {
            role: spec.role,
            is_on_host: self.format.keeps_on_host(spec),
            bytes: (size.buffer_len(spec) as u64).next_multiple_of(LINE as u64)
                * spec.storage.dtype().size() as u64,
        })
    }

    /// The number of coefficients of the tensor's rule.
    pub fn coefficients(&self) -> usize {
        self.group.coefficients()
    }

    /// Makes `scratch` plan for a part of `len` elements, and returns that part's place if it has a survey.
    pub fn count_in(
        &self,
        scratch: &mut Scratch,
        len: usize,
        limits: &Limits,
    ) -> Option<SurveyPlace> {
        scratch.table.add(len, self.parameter.holder() == Holder::Owned, limits);
        scratch.window_plan.add(self.arrays().filter(|array| array.is_on_host).count(), len);
        scratch.place(limits, self.group.kernels.id, &self.schema, self.matrices.as_ref(), len)
    }
}
