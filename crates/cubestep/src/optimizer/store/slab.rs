//! A *slab*: one allocation for each array of many tensors. Its tensors share their kernels, so they can
//! share launches.

use std::ops::Range;
use std::sync::Arc;

use cubestep_kernels::step::layout::factor;

use crate::dtype::DType;
use crate::error::Checked;
use crate::plan::limits::Limits;
use crate::plan::slab::{SlabLayout, SlabOffsets};
use crate::rules::MAX_COEFFICIENTS;
use crate::runtime::{Buffer, Device};
use crate::step::{KernelsId, RuleKernels};
use crate::tensor::state::{Extent, Role, StateSpec, TensorFormat};

/// How many arrays a launch over tiles binds beside the weights and the gradients, for a tensor with `specs`.
pub(in crate::optimizer) fn bound_arrays(specs: &[StateSpec], kernels: KernelsId) -> usize {
    let arrays =
        specs.iter().filter(|spec| spec.extent == Extent::Element && spec.role != Role::Weights);
    arrays.count() + usize::from(kernels.has_survey)
}

pub(in crate::optimizer) struct StateSlab {
    pub kernels: RuleKernels,
    pub coefficients: usize,
    pub format: TensorFormat,
    /// The specs of the slab's first tensor. Those of its other tensors differ at most in their names and first
    /// values.
    pub specs: Arc<[StateSpec]>,
    pub layout: SlabLayout,
    /// The allocation for each spec.
    pub arrays: Vec<Buffer>,
    /// Each part's count of steps.
    pub steps: Buffer,
    /// Each part's factors for the present step.
    pub factors: Buffer,
}

impl StateSlab {
    /// The layout of an empty slab with `arrays` arrays. The factors of all its parts must fit one buffer too.
    pub fn empty_layout(arrays: usize, limits: &Limits) -> SlabLayout {
        SlabLayout::new(
            arrays,
            limits.capacity(),
            limits.capacity() / (factor::COUNT + MAX_COEFFICIENTS),
        )
    }

    /// A slab of zeros, as large as the room of `layout`.
    pub fn new(
        device: &Device,
        (kernels, coefficients): (RuleKernels, usize),
        format: TensorFormat,
        specs: Arc<[StateSpec]>,
        layout: SlabLayout,
    ) -> Checked<Self> {
        let zeros = |dtype, len| Buffer::zeroed(device, dtype, len);
        let room = &layout.room;
        let arrays =
            specs.iter().zip(&room.arrays).map(|(spec, &len)| match format.keeps_on_host(spec) {
                true => Buffer::zeroed_on_host(device, spec.storage.dtype(), len),
                false => zeros(spec.storage.dtype(), len),
            });
        Ok(Self {
            kernels,
            coefficients,
            format,
            arrays: arrays.collect::<Checked<_>>()?,
            steps: zeros(DType::U32, room.parts)?,
            factors: zeros(DType::U32, room.parts * (factor::COUNT + coefficients))?,
            specs,
            layout,
        })
    }

    /// The number of words that each part has among the factors.
    pub fn factors_stride(&self) -> usize {
        factor::COUNT + self.coefficients
    }

    /// Some `words` of the factors of the part at `offsets`.
    pub fn factors_of(&self, offsets: &SlabOffsets, words: Range<usize>) -> Buffer {
        let first = offsets.index * self.factors_stride();
        self.factors.view(first + words.start..first + words.end)
    }

    pub fn arrays_where(
        &self,
        is_wanted: impl Fn(&StateSpec) -> bool,
    ) -> impl Iterator<Item = &Buffer> {
        self.specs
            .iter()
            .zip(&self.arrays)
            .filter(move |(spec, _)| is_wanted(spec))
            .map(|(_, array)| array)
    }

    /// The number of NorMuon's array for the outputs, if the slab has it.
    pub fn variances(&self) -> Option<usize> {
        self.kernels.id.iteration?;
        self.specs.iter().position(|spec| spec.extent != Extent::Element)
    }

    pub fn arrays_with(&self, role: Role) -> impl Iterator<Item = &Buffer> {
        self.arrays_where(move |spec| spec.role == role)
    }

    /// The master copy and the average, as far as there are any.
    pub fn copies(&self) -> impl Iterator<Item = &Buffer> {
        self.arrays_with(Role::Master).chain(self.arrays_with(Role::Average))
    }

    /// Where a part begins in the first array with `role` and `extent`. An update takes one offset for all of a rule's
    /// arrays of elements.
    pub fn offset_of(&self, role: Role, extent: Extent, offsets: &SlabOffsets) -> Option<usize> {
        Some(
            offsets.arrays
                [self.specs.iter().position(|spec| (spec.role, spec.extent) == (role, extent))?],
        )
    }

    /// The buffer of `len` numbers of array number `array`, for the part at `offsets`.
    pub fn view(&self, array: usize, offsets: &SlabOffsets, len: usize) -> Buffer {
        let start = offsets.arrays[array];
        self.arrays[array].view(start..start + self.specs[array].storage.buffer_len(len))
    }
}
