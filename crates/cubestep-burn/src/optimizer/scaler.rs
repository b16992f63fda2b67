//! Multiplies a loss by the loss scale, on the device.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once, Weak};

use burn::backend::Shape;
use burn::tensor::{DType, Tensor};
use burn_cubecl::tensor::CubeTensor;

use super::engine::Engine;
use crate::tensors::{Queue, copy, tensor_of};

/// Multiplies a loss by an optimizer's [loss scale](crate::LossScale), from
/// [`Optimizer::scaler`](crate::Optimizer::scaler). Clones follow the same scale. The default belongs to no
/// optimizer, and scales by 1. So does a scaler whose optimizer has been dropped, which also prints a warning.
///
/// Under a `Learner`, keep it in the model, in a field marked `#[module(skip)]`.
#[derive(Clone, Default)]
pub struct LossScaler(Option<Weak<Scale>>);

impl LossScaler {
    pub(super) fn new(scale: &Arc<Scale>) -> Self {
        Self(Some(Arc::downgrade(scale)))
    }

    /// `loss` in f32, times the scale as the steps so far have left it. Call `backward` on the result. Nothing waits
    /// for the device.
    pub fn scale<const D: usize>(&self, loss: Tensor<D>) -> Tensor<D> {
        let (device, loss) = (loss.device(), loss.cast(DType::F32));
        let Some(scale) = self.of_optimizer() else { return loss };
        loss * scale.factor().to_device(&device.without_autodiff()).reshape([1; D])
    }

    fn of_optimizer(&self) -> Option<Arc<Scale>> {
        static WARNING: Once = Once::new();
        let scale = self.0.as_ref()?.upgrade();
        if scale.is_none() {
            WARNING.call_once(|| {
                eprintln!(
                    "cubestep: warning: this scaler's optimizer has been dropped, so it scales by 1"
                );
            });
        }
        scale
    }
}

/// An optimizer's loss scale.
pub(crate) struct Scale {
    queue: Arc<Queue>,
    /// The optimizer's own buffer, which steps write.
    live: CubeTensor,
    was_read: AtomicBool,
}

impl Scale {
    pub(super) fn new(engine: &Engine) -> Self {
        let (queue, handle) = (engine.queue.clone(), engine.get().loss_scale().handle().0.clone());
        let live = CubeTensor::new_contiguous(
            queue.device.client(),
            queue.device.clone(),
            Shape::new([1]),
            handle,
            DType::F32,
        );
        Self { queue, live, was_read: false.into() }
    }

    /// A copy of the scale.
    pub(super) fn factor(&self) -> Tensor<1> {
        self.was_read.store(true, Ordering::Relaxed);
        let (device, live) = (self.queue.pinned.clone(), self.live.clone());
        let outputs = vec![(Shape::new([1]), DType::F32)];
        let mut copies =
            self.queue.submit(Vec::new(), outputs, move |_| vec![copy(&device, &live)]);
        Tensor::from_dispatch(tensor_of(copies.remove(0)))
    }

    /// Whether the scale has been read since the last call.
    #[cfg(feature = "train")]
    pub fn take_was_read(&self) -> bool {
        self.was_read.swap(false, Ordering::Relaxed)
    }
}

impl std::fmt::Debug for LossScaler {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let has_optimizer = self.0.as_ref().is_some_and(|scale| scale.strong_count() > 0);
        f.debug_struct("LossScaler").field("has_optimizer", &has_optimizer).finish()
    }
}
