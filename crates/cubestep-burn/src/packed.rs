//! Packed Adam on Burn's tensors, for trainers of Gaussian splats.

use std::ops::DerefMut;
use std::sync::{Arc, Mutex, mpsc};

use burn::backend::TensorMetadata;
use burn::tensor::{Bool, DType, Int, Tensor};
use burn_cubecl::tensor::CubeTensor;
use cubestep::packed::{Attribute, Settings};
use cubestep::{Buffer, Device};

use crate::error::{Error, Result};
use crate::tensors::{
    Primitive, Queue, adopt, between_streams, copy, fit, locked, primitive_of, tensor_of,
    writable_copy,
};
use crate::walk::{Tracking, check_pair, primitive};

/// [`cubestep::PackedAdam`] for a scene whose attributes are Burn's tensors, each with a row for each splat.
///
/// ```no_run
/// use burn::prelude::*;
/// use cubestep_burn::PackedAdam;
/// use cubestep_burn::cubestep::packed::{Attribute, Rows, Settings};
///
/// # fn train(mut means: Tensor<2>, mut sh: Tensor<2>, keep: Tensor<1, Int>) -> Result<(), cubestep_burn::Error> {
/// let attributes = [Attribute::lent("means", 3), Attribute::lent("sh", 45).second_moment_per_row()];
/// let mut adam = PackedAdam::new(&means.device(), &Settings::plain(1e-3), means.dims()[0], attributes)?;
///
/// let grads = (means.clone().sum() + sh.clone().sum()).backward();
/// let grads = [means.grad(&grads), sh.grad(&grads)];
/// let outcome;
/// ([means, sh], outcome) = adam.step([means, sh], grads, None);
/// outcome?;
///
/// // Prune the moments here, and the weights in Burn.
/// let numbers = adam.row_numbers(keep.clone())?;
/// adam.inner().densify(&[Rows::Keep(&numbers)])?;
/// [means, sh] = [means, sh].map(|weights| weights.select(0, keep.clone()).detach().require_grad());
/// # Ok(()) }
/// ```
pub struct PackedAdam {
    inner: Arc<Mutex<cubestep::PackedAdam>>,
    queue: Arc<Queue>,
    /// It has autodiff off.
    device: burn::tensor::Device,
}

/// What a step takes besides the weights.
struct Inputs {
    grads: Vec<Option<Buffer>>,
    visible: Option<Buffer>,
}

impl PackedAdam {
    /// A scene of `rows` splats on `device`. Each attribute must be [lent](Attribute::lent).
    pub fn new<'a>(
        device: &burn::tensor::Device,
        settings: &Settings,
        rows: usize,
        attributes: impl IntoIterator<Item = Attribute<'a>>,
    ) -> Result<Self, Error> {
        let witness = Tensor::<1>::zeros([1], device).without_autodiff();
        let device = witness.device();
        let cube = primitive(witness, "the scene")?.0.device();
        let pinned = Device::from_client(cube.client())?;
        let inner = cubestep::PackedAdam::new(&pinned, settings, rows, attributes)?;
        let queue = Queue::new(cube, &Buffer::zeros(&pinned, 1)?);
        Ok(Self { inner: Arc::new(Mutex::new(inner)), queue: Arc::new(queue), device })
    }

    /// cubestep's own optimizer, to set rates, densify, reset moments, save and load.
    pub fn inner(&mut self) -> impl DerefMut<Target = cubestep::PackedAdam> {
        locked(&self.inner)
    }

    /// Takes a step, and returns the weights beside the outcome. If the step is refused, they have their old values.
    ///
    /// `weights` and `grads` are in the order of the attributes, in f32, and of shape `[rows, columns]`. An attribute with
    /// no gradient is untouched, and so is a row that is not `visible`. Weights are updated in place if nothing else
    /// holds them, and come back as new autodiff leaves. The call waits for Burn's fusion thread, but not for the device.
    #[must_use = "the weights are returned"]
    pub fn step<const N: usize>(
        &mut self,
        weights: [Tensor<2>; N],
        grads: [Option<Tensor<2>>; N],
        visible: Option<Tensor<1, Bool>>,
    ) -> ([Tensor<2>; N], Result<(), Error>) {
        let inputs = match self.inputs(&weights, grads, visible) {
            Ok(inputs) => inputs,
            Err(error) => return (weights, Err(error)),
        };
        let tracking = weights.each_ref().map(Tracking::of);
        let weights =
            weights.map(|weights| primitive(weights, "").expect("the weights have been checked").0);
        let (inner, queue, (sender, receiver)) =
            (self.inner.clone(), self.queue.clone(), mpsc::channel());
        let stepped = self.queue.replace(weights.into(), move |mut weights| {
            drop(sender.send(step(&mut locked(&inner), &queue, &mut weights, &inputs)));
            weights
        });
        let outcome = self
            .queue
            .wait()
            .and_then(|()| receiver.try_recv().unwrap_or(Err(Error::failed_input())));
        let mut stepped =
            stepped.into_iter().map(|weights| Tensor::from_dispatch(tensor_of(weights)));
        (
            tracking.map(|tracking| {
                tracking.leaf(stepped.next().expect("a task returns all its inputs"))
            }),
            outcome,
        )
    }

    /// A copy of `numbers`, for [`Rows`](cubestep::packed::Rows).
    pub fn row_numbers(&self, numbers: Tensor<1, Int>) -> Result<Buffer, Error> {
        self.check_device("the list of rows", numbers.device())?;
        // Every number that is negative or too large becomes 2^31 - 1, which no scene in Burn has.
        let numbers = numbers.without_autodiff();
        let numbers = match numbers.dtype().size() {
            4.. => numbers.clamp_max(i32::MAX),
            _ => numbers.cast(DType::I32),
        };
        let numbers = numbers.clone().mask_fill(numbers.lower_elem(0), i32::MAX).cast(DType::I32);
        let numbers = primitive_of(numbers.into_dispatch())
            .ok_or_else(|| Error::Backend("the list of rows".into()))?;
        let device = &self.queue.pinned;
        let numbers = self.queue.buffers(vec![numbers])?;
        let own = between_streams(&self.queue, numbers.iter(), || Ok(copy(device, &numbers[0])))?;
        let shape = own.meta.shape();
        let strides = own.meta.strides();
        Ok(Buffer::adopt(device, own.handle.clone(), cubestep::DType::U32, shape, strides)?)
    }

    /// A copy of `rows`, for [`reset_moments_where`](cubestep::PackedAdam::reset_moments_where).
    pub fn mask(&self, rows: Tensor<1, Bool>) -> Result<Buffer, Error> {
        self.check_device("the mask", rows.device())?;
        Ok(self.buffers(vec![primitive(rows.float().cast(DType::F32), "the mask")?.0])?.remove(0))
    }

    fn check_device(&self, name: &str, device: burn::tensor::Device) -> Result {
        if device == self.device { Ok(()) } else { Err(Error::Device(name.into())) }
    }

    /// Dense buffers with the values of `tensors`, to be read.
    fn buffers(&self, tensors: Vec<Primitive>) -> Result<Vec<Buffer>> {
        let queue = &self.queue;
        let tensors = self.queue.buffers(tensors)?;
        let dense = |tensor| {
            adopt(
                &queue.pinned,
                fit(&queue.pinned, queue.stream, tensor).as_ref().unwrap_or(tensor),
            )
        };
        between_streams(queue, tensors.iter(), || tensors.iter().map(dense).collect())
    }

    fn inputs<const N: usize>(
        &self,
        weights: &[Tensor<2>; N],
        grads: [Option<Tensor<2>>; N],
        visible: Option<Tensor<1, Bool>>,
    ) -> Result<Inputs> {
        if self.queue.pinned.client().is_capturing() {
            let reason =
                "every replay would repeat one step's count and rates; step outside the capture";
            return Err(Error::Capture(reason.into()));
        }
        let inner = locked(&self.inner);
        let mut primitives = Vec::new();
        let mut names = inner.parts().map(|part| part.name());
        let has_grad = grads.each_ref().map(Option::is_some);
        for (weights, grad) in weights.iter().zip(grads) {
            let name = names.next().unwrap_or("an extra tensor");
            check_pair(name, weights, grad.as_ref().unwrap_or(weights), &self.device)?;
            if weights.is_tracked() && !weights.is_require_grad() {
                return Err(Error::NoLeaf(name.into()));
            }
            let [rows, columns] = weights.dims();
            if rows != inner.rows() {
                return Err(Error::Rows(name.into(), [rows, columns], inner.rows()));
            }
            primitives
                .extend(grad.map(|grad| primitive(grad, name)).transpose()?.map(|(grad, _)| grad));
        }
        let mut buffers = self.buffers(primitives)?.into_iter();
        let grads = has_grad.iter().map(|&has| has.then(|| buffers.next()).flatten()).collect();
        Ok(Inputs { grads, visible: visible.map(|rows| self.mask(rows)).transpose()? })
    }
}

/// Steps `weights` in place where nothing else holds them, and replaces the others with stepped copies.
fn step(
    adam: &mut cubestep::PackedAdam,
    queue: &Queue,
    weights: &mut [CubeTensor],
    inputs: &Inputs,
) -> Result {
    let copies = between_streams(queue, weights.iter(), || {
        let pairs = weights.iter().zip(&inputs.grads);
        let copies: Vec<_> = pairs
            .map(|(own, grad)| grad.as_ref().and_then(|_| writable_copy(queue, own)))
            .collect();
        let mut buffers = Vec::new();
        for ((own, copy), grad) in weights.iter().zip(&copies).zip(&inputs.grads) {
            let adopted = |grad| {
                adopt(&queue.pinned, copy.as_ref().unwrap_or(own)).map(|weights| (weights, grad))
            };
            buffers.push(grad.as_ref().map(adopted).transpose()?);
        }
        let pairs =
            buffers.iter().map(|pair| pair.as_ref().map(|(weights, grad)| (weights, *grad)));
        adam.step_lent(pairs, inputs.visible.as_ref())?;
        Ok(copies)
    })?;
    weights
        .iter_mut()
        .zip(copies)
        .for_each(|(own, copy)| copy.into_iter().for_each(|copy| *own = copy));
    Ok(())
}

impl std::fmt::Debug for PackedAdam {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        locked(&self.inner).fmt(f)
    }
}
