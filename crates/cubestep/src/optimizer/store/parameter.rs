//! What the caller says of a tensor that is to be added.

use std::ops::Range;
use std::sync::Arc;

use cubestep_kernels::tile::walk::TILE;

use crate::check;
use crate::dtype::DType;
use crate::error::Checked;
use crate::recipe::{Assignment, ModelTensor};
use crate::runtime::Buffer;
use crate::tensor::{Axes, Holder, MatrixLayout};

/// The most elements in a tensor.
const MAX_LEN: u64 = check::addressable(1 << 40);

/// A named tensor, for [`Optimizer::add`](crate::Optimizer::add).
#[derive(Clone, Debug)]
pub struct Parameter<'a> {
    pub(super) name: Arc<str>,
    group: Option<&'a str>,
    /// What an adapter has resolved its recipe to, for this tensor.
    pub(in crate::optimizer) assignment: Option<&'a Assignment>,
    pub(super) source: InitialWeights<'a>,
    pub(super) dtype: DType,
    pub(super) shape: Option<Arc<[usize]>>,
    layout: MatrixLayout,
    /// The first element and the length of the whole tensor.
    range_of: Option<(usize, usize)>,
    /// Whether checkpoints treat adopted weights as they treat owned weights.
    pub(super) is_saved: bool,
}

#[derive(Clone, Debug)]
pub(super) enum InitialWeights<'a> {
    Values(&'a [f32]),
    Zeros(usize),
    Adopted(Buffer),
    Lent(usize),
}

impl<'a> Parameter<'a> {
    /// Weights that the optimizer copies from `values`, holds, and saves in its checkpoints.
    pub fn owned(name: &str, values: &'a [f32]) -> Self {
        Self::new(name, InitialWeights::Values(values))
    }

    /// Owned weights that start as `len` zeros, for a checkpoint or a kernel to fill.
    pub fn zeros(name: &str, len: usize) -> Self {
        Self::new(name, InitialWeights::Zeros(len))
    }

    /// Weights that stay the caller's, and are updated in place. They may be f32, f16 or bf16. Checkpoints leave
    /// the weights out, but store their master copy if there is one.
    pub fn adopted(name: &str, weights: &Buffer) -> Self {
        Self::new(name, InitialWeights::Adopted(weights.clone())).dtype(weights.dtype())
    }

    /// See `adapter::ParameterExt`.
    pub(crate) fn adopted_and_saved(name: &str, weights: &Buffer) -> Self {
        Self { is_saved: true, ..Self::adopted(name, weights) }
    }

    /// Weights of `len` elements that the caller lends to each step, through
    /// [`Gradients::insert_lent`](crate::Gradients::insert_lent) or [`step_lent`](crate::Optimizer::step_lent).
    /// Lending suits a framework that moves its weights between steps, or that must be their only holder.
    pub fn lent(name: &str, len: usize) -> Self {
        Self::new(name, InitialWeights::Lent(len))
    }

    fn new(name: &str, source: InitialWeights<'a>) -> Self {
        Self {
            name: name.into(),
            group: None,
            assignment: None,
            source,
            dtype: DType::F32,
            shape: None,
            layout: MatrixLayout::default(),
            range_of: None,
            is_saved: false,
        }
    }

    /// Makes the weights f16 or bf16. The default is f32, or the type of an adopted buffer.
    #[must_use]
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.dtype = dtype;
        self
    }

    /// Gives the tensor a shape, in row-major order. For a shard, it is the shape of the whole tensor.
    ///
    /// A shape is optional. Checkpoints store it, and refuse to load one shape into another.
    ///
    /// ```
    /// use cubestep::{AdamW, Device, Optimizer, Options, Parameter};
    /// let mut optimizer = Optimizer::new(&Device::best()?, AdamW::new(), Options::new())?;
    /// optimizer.add([Parameter::zeros("weight", 15).shape(&[5, 3])])?;
    /// assert_eq!(optimizer.shape("weight")?, Some(&[5, 3][..]));
    /// # Ok::<(), cubestep::Error>(())
    /// ```
    #[must_use]
    pub fn shape(mut self, shape: &[usize]) -> Self {
        self.shape = Some(shape.into());
        self
    }

    /// Tells [`Muon`](crate::Muon) that the tensor is a stack of matrices, as [`Recipe::stacks`](crate::Recipe::stacks) does.
    #[must_use]
    pub fn stack(mut self) -> Self {
        self.layout.axes = Some(Axes::Stack);
        self
    }

    /// Tells Muon that the tensor is the filters of a convolution, as [`Recipe::filters`](crate::Recipe::filters) does.
    #[must_use]
    pub fn filters(mut self) -> Self {
        self.layout.axes = Some(Axes::Filters);
        self
    }

    /// Tells Muon that each matrix is blocks with these numbers of `outputs`, as [`Recipe::blocks`](crate::Recipe::blocks) does.
    #[must_use]
    pub fn blocks(mut self, outputs: &[usize]) -> Self {
        self.layout.blocks = Some(outputs.into());
        self
    }

    /// Puts the tensor in this group.
    #[must_use]
    pub fn group(mut self, group: &'a str) -> Self {
        self.group = Some(group);
        self
    }

    /// See `adapter::ParameterExt`.
    pub(crate) fn assigned(mut self, assignment: &'a Assignment) -> Self {
        self.assignment = Some(assignment);
        self
    }

    pub(in crate::optimizer) fn info(&self) -> ModelTensor<'_> {
        let shape = self.shape.as_deref();
        ModelTensor {
            shape,
            group: self.group,
            layout: Some(&self.layout),
            ..ModelTensor::shapeless(&self.name)
        }
    }

    /// Makes these weights a shard: the elements from `start` on of a tensor of `total` elements. The shard must
    /// begin at a multiple of [`TILE`](crate::TILE), and end at such a multiple or at `total`.
    #[must_use]
    pub fn range_of(mut self, start: usize, total: usize) -> Self {
        self.range_of = Some((start, total));
        self
    }

    pub(super) fn len(&self) -> usize {
        match &self.source {
            InitialWeights::Values(values) => values.len(),
            InitialWeights::Zeros(len) | InitialWeights::Lent(len) => *len,
            InitialWeights::Adopted(buffer) => buffer.len(),
        }
    }

    pub(super) fn holder(&self) -> Holder {
        match self.source {
            InitialWeights::Values(_) | InitialWeights::Zeros(_) => Holder::Owned,
            InitialWeights::Adopted(_) => Holder::Adopted,
            InitialWeights::Lent(_) => Holder::Lent,
        }
    }

    pub(super) fn adopted_weights(&self) -> Option<&Buffer> {
        match &self.source {
            InitialWeights::Adopted(buffer) => Some(buffer),
            _ => None,
        }
    }

    /// The elements that the parameter covers, and the length of the whole tensor.
    pub(super) fn elements(&self) -> Checked<(Range<usize>, usize)> {
        let (name, (start, total)) = (&self.name, self.range_of.unwrap_or((0, self.len())));
        check::at_most(format_args!("the length of {name:?}"), total as u64, MAX_LEN)?;
        self.shape
            .iter()
            .try_for_each(|shape| check::shape(format_args!("{name:?}"), shape, total))?;
        let range = start..start.saturating_add(self.len());
        let range = check::range(format_args!("{name:?}"), range, 0..total)?;
        for edge in [range.start, range.end] {
            let aligned = edge % TILE == 0 || edge == total;
            let expected = "a multiple of TILE or the tensor's end";
            check::setting(format_args!("an edge of {name:?}"), edge as f64, aligned, expected)?;
        }
        Ok((range, total))
    }
}
