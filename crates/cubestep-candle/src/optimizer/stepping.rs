//! The step, the loss scale, and candle's trait.

use std::sync::atomic::Ordering;

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, Var};

use super::{Optimizer, Variable};
use crate::config::OptimizerConfig;
use crate::error::{Error, Result};
use crate::memory::{dtype_of, storage_id};

impl Optimizer {
    /// `loss` in f32, times the [loss scale](crate::LossScale), with no wait for the device. With no loss scale, it
    /// returns `loss`. `backward_step` calls this itself. No other step, and no load, may come between this call
    /// and the step on its gradients, since either can change the scale.
    pub fn scale_loss(&self, loss: &Tensor) -> Result<Tensor> {
        if self.inner.options().get_loss_scale().is_none() {
            return Ok(loss.clone());
        }
        let scale = Tensor::zeros((), DType::F32, &self.device)?;
        let (number, one) = (self.inner.loss_scale(), &self.one);
        // SAFETY: the division keeps no buffer.
        unsafe {
            self.memory.0.lend(&[&scale], &[], |out, _| Ok(cubestep::divide(number, one, &out[0])?))
        }?;
        self.is_scaled.store(true, Ordering::Relaxed);
        Ok(loss.to_dtype(DType::F32)?.broadcast_mul(&scale.to_device(loss.device())?)?)
    }

    /// `grad`, once it is known to fit its variable. It is copied only if it is not contiguous, or is itself a variable.
    fn fitted(&self, Variable { name, var, .. }: &Variable, grad: &Tensor) -> Result<Tensor> {
        if !grad.device().same_device(&self.device) {
            return Err(Error::Device(name.clone(), grad.device().location()));
        }
        if grad.dims() != var.dims() {
            return Err(Error::Shape(name.clone(), var.dims().into(), grad.dims().into()));
        }
        dtype_of(name, grad)?;
        let is_fit = grad.is_contiguous() && !self.storages.contains(&storage_id(grad));
        Ok(if is_fit { grad.clone() } else { grad.detach().force_contiguous()? })
    }

    /// The trait's `step`, with this crate's own error.
    pub fn try_step(&mut self, grads: &GradStore) -> Result {
        self.check_not_swapped()?;
        self.refused_rate.into_iter().try_for_each(|rate| self.set_rate(rate))?;
        if self.inner.options().get_loss_scale().is_some() && !*self.is_scaled.get_mut() {
            return Err(Error::UnscaledLoss);
        }
        let (mut places, mut weights, mut fitted) = (Vec::new(), Vec::new(), Vec::new());
        for variable in &self.variables {
            // candle refuses to lock some empty tensors.
            let grad = grads.get(&variable.var).filter(|_| variable.var.elem_count() > 0);
            places.push(grad.map(|_| weights.len()));
            if let Some(grad) = grad {
                fitted.push(self.fitted(variable, grad)?);
                weights.push(variable.var.as_tensor());
            }
        }
        let inner = &mut self.inner;
        // SAFETY: a step keeps no view of lent weights or of gradients, and never writes a gradient.
        unsafe {
            self.memory.0.lend(&weights, &fitted, |weights, grads| {
                Ok(inner.step_lent(
                    places.iter().map(|place| place.map(|place| (&weights[place], &grads[place]))),
                )?)
            })
        }?;
        *self.is_scaled.get_mut() = false;
        Ok(())
    }
}

impl candle_nn::Optimizer for Optimizer {
    type Config = OptimizerConfig;

    fn new(vars: Vec<Var>, config: OptimizerConfig) -> candle_core::Result<Self> {
        let numbered = vars.into_iter().enumerate().map(|(index, var)| (index.to_string(), var));
        Ok(Self::of(&config, numbered.collect(), false)?)
    }

    /// Updates the variables in place. On CUDA it does not wait for the device.
    fn step(&mut self, grads: &GradStore) -> candle_core::Result<()> {
        Ok(self.try_step(grads)?)
    }

    fn backward_step(&mut self, loss: &Tensor) -> candle_core::Result<()> {
        if std::mem::take(self.is_scaled.get_mut()) {
            return Err(Error::ScaledTwice.into());
        }
        let outcome = self.scale_loss(loss).and_then(|loss| self.try_step(&loss.backward()?));
        *self.is_scaled.get_mut() = false;
        Ok(outcome?)
    }

    /// The rate of the default group.
    fn learning_rate(&self) -> f64 {
        self.rate()
    }

    /// Sets the rate of the default group, and moves the other groups' rates in proportion. If the rate is negative or
    /// not finite, the next step is an error.
    fn set_learning_rate(&mut self, lr: f64) {
        drop(self.set_rate(lr));
    }
}
