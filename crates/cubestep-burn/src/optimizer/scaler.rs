//! Multiplies a loss by the loss scale, on the device.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use burn::backend::Shape;
use burn::tensor::{DType, Tensor};
use burn_cubecl::tensor::CubeTensor;

use super::engine::Engine;
use crate::tensors::{Queue, copy, tensor_of};

/// Multiplies a loss by an optimizer's [loss scale](crate::LossScale), from
/// [`Optimizer::scaler`](crate::Optimizer::scaler). Clones follow the same scale. The default belongs to no
/// optimizer, and scales by 1.
///
/// Under a `Learner`, keep it in the model, in a field marked `#[module(skip)]`.
#[derive(Clone, Default)]
pub struct LossScaler(Option<Arc<Scale>>);

struct Scale {
    queue: Arc<Queue>,
    /// The optimizer's own buffer, which steps write.
    live: CubeTensor,
    was_read: AtomicBool,
}

impl LossScaler {
    pub(super) fn new(engine: &Engine) -> Self {
        let (queue, handle) = (engine.queue.clone(), engine.get().loss_scale().handle().0.clone());
        let live = CubeTensor::new_contiguous(
            queue.device.client(),
            queue.device.clone(),
            Shape::new([1]),
            handle,
            DType::F32,
        );
        Self(Some(Arc::new(Scale { queue, live, was_read: false.into() })))
    }

    /// `loss` in f32, times the scale as the steps so far have left it. Call `backward` on the result. Nothing waits
    /// for the device.
    pub fn scale<const D: usize>(&self, loss: Tensor<D>) -> Tensor<D> {
        let (device, loss) = (loss.device(), loss.cast(DType::F32));
        let Some(factor) = self.factor() else { return loss };
        let factor = factor.to_device(&device.clone().without_autodiff()).reshape([1; D]);
        loss * factor
    }

    pub(super) fn factor(&self) -> Option<Tensor<1>> {
        let scale = self.0.as_ref()?;
        scale.was_read.store(true, Ordering::Relaxed);
        let (device, live) = (scale.queue.pinned.clone(), scale.live.clone());
        let outputs = vec![(Shape::new([1]), DType::F32)];
        let copy =
            scale.queue.submit(Vec::new(), outputs, move |_| vec![copy(&device, &live)]).pop()?;
        Some(Tensor::from_dispatch(tensor_of(copy)))
    }

    /// Whether the scale has been read since the last call.
    #[cfg(feature = "train")]
    pub(crate) fn take_was_read(&self) -> bool {
        self.0.as_ref().is_some_and(|scale| scale.was_read.swap(false, Ordering::Relaxed))
    }
}

impl std::fmt::Debug for LossScaler {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("LossScaler").field("has_optimizer", &self.0.is_some()).finish()
    }
}
