//! Multiplies a loss by the loss scale, on the device, and checks that each step's loss was.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use burn::backend::Shape;
use burn::module::ParamId;
use burn::tensor::{DType, Tensor};
use burn_cubecl::tensor::CubeTensor;
use cubestep::LossScale;
use rustc_hash::FxHashSet;

use crate::error::{Error, Result};
use crate::tensors::{Queue, copy, tensor_of};
use crate::walk::Parameter;

thread_local! {
    /// The last scaler that this thread has used since its last step. A model hides its scaler from
    /// the optimizer, so only this shows that the model has the wrong scaler.
    static LAST_USED: Cell<Option<LossScaler>> = const { Cell::new(None) };
}

/// Multiplies a loss by an optimizer's [loss scale](crate::LossScale), from
/// [`Optimizer::scaler`](crate::Optimizer::scaler). Clones follow the same scale. The default
/// belongs to no optimizer, and scales by 1. So does a scaler whose optimizer has been dropped.
///
/// An optimizer with a loss scale refuses a step unless its own scale has been used since the last.
/// Under a `Learner`, keep the scaler in the model, in a field marked `#[module(skip)]`.
#[derive(Clone, Default)]
pub struct LossScaler(Weak<Scale>);

impl LossScaler {
    pub(crate) fn new(scale: &Arc<Scale>) -> Self {
        Self(Arc::downgrade(scale))
    }

    /// `loss` in f32, times the scale as the steps so far have left it. Call `backward` on the
    /// result. Nothing waits for the device.
    pub fn scale<const D: usize>(&self, loss: Tensor<D>) -> Tensor<D> {
        LAST_USED.set(Some(self.clone()));
        let device = loss.device().without_autodiff();
        let loss = loss.cast(DType::F32);
        let Some(scale) = self.0.upgrade() else { return loss };
        scale.was_applied.store(true, Ordering::Relaxed);
        loss * scale.factor().to_device(&device).reshape([1; D])
    }

    /// The scale that this scaler multiplies by, unless that is always 1.
    fn active_scale(&self) -> Option<Arc<Scale>> {
        self.0.upgrade().filter(|scale| scale.setting.is_some())
    }
}

/// An optimizer's loss scale.
pub(crate) struct Scale {
    queue: Arc<Queue>,
    /// The optimizer's own buffer, which steps write.
    live: CubeTensor,
    setting: Option<LossScale>,
    /// The parameters that the optimizer was made for.
    trained: FxHashSet<ParamId>,
    /// Whether a scaler has multiplied a loss by this scale since the last step.
    was_applied: AtomicBool,
    /// Whether the program has read the scale since the last step, to multiply by it itself.
    was_read: AtomicBool,
}

impl Scale {
    pub fn new(
        queue: Arc<Queue>,
        optimizer: &cubestep::Optimizer,
        trained: &[Parameter],
    ) -> Arc<Self> {
        LAST_USED.set(None);
        let live = CubeTensor::new_contiguous(
            queue.device.client(),
            queue.device.clone(),
            Shape::new([1]),
            optimizer.loss_scale().handle().0.clone(),
            DType::F32,
        );
        Arc::new(Self {
            queue,
            live,
            setting: optimizer.options().get_loss_scale(),
            trained: trained.iter().map(|parameter| parameter.id).collect(),
            was_applied: false.into(),
            was_read: false.into(),
        })
    }

    /// A copy of the scale.
    pub(super) fn factor(&self) -> Tensor<1> {
        let device = self.queue.pinned.clone();
        let live = self.live.clone();
        let outputs = vec![(Shape::new([1]), DType::F32)];
        let mut copies =
            self.queue.submit(Vec::new(), outputs, move |_| vec![copy(&device, &live)]);
        Tensor::from_dispatch(tensor_of(copies.remove(0)))
    }

    /// Notes that the program has been given the scale as a number.
    pub fn note_read(&self) {
        self.was_read.store(true, Ordering::Relaxed);
    }

    /// A load may change a dynamic scale, and so outdates the losses that were scaled before it.
    pub fn note_load(&self) {
        if !matches!(self.setting, Some(LossScale::Fixed(_))) {
            self.forget_uses();
        }
    }

    /// Makes the next step need a loss that is scaled from now on.
    pub(super) fn forget_uses(&self) {
        LAST_USED.set(None);
        self.was_applied.store(false, Ordering::Relaxed);
        self.was_read.store(false, Ordering::Relaxed);
    }

    /// Refuses a step on the gradients of `parameters`, unless their loss was multiplied by this
    /// scale since the last step.
    pub fn check_step(&self, parameters: &[Parameter]) -> Result {
        let last_used = LAST_USED.take();
        let was_read = self.was_read.swap(false, Ordering::Relaxed);
        if self.was_applied.swap(false, Ordering::Relaxed) {
            return Ok(());
        }
        if self.setting.is_some() {
            // If the loss went through some other scaler, the scale was read only to be logged.
            let is_scaled_by_hand = was_read && last_used.is_none();
            return if is_scaled_by_hand { Ok(()) } else { Err(Error::UnscaledLoss) };
        }
        // The scaler of another model's optimizer has nothing to do with this step.
        if let Some(other) = last_used.and_then(|scaler| scaler.active_scale())
            && parameters.iter().any(|parameter| other.trained.contains(&parameter.id))
        {
            return Err(Error::OtherScaler);
        }
        Ok(())
    }

    /// The result of `loss`, unless `loss` multiplies by the loss scale of any optimizer.
    pub(super) fn unscaled(&self, loss: impl FnOnce() -> Tensor<1>) -> Result<Tensor<1>> {
        self.forget_uses();
        let loss = loss();
        let used = LAST_USED.take().and_then(|scaler| scaler.active_scale());
        self.forget_uses();
        if used.is_some() { Err(Error::ScaledTwice) } else { Ok(loss) }
    }
}

impl std::fmt::Debug for LossScaler {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let has_optimizer = self.0.strong_count() > 0;
        f.debug_struct("LossScaler").field("has_optimizer", &has_optimizer).finish()
    }
}
