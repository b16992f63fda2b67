//! The step, the loss scale, and candle's trait.

use std::sync::atomic::Ordering;

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, Var};
use cubestep::adapter::OptimizerExt;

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
        let number = self.inner.loss_scale();
        let one = &self.one;
        // SAFETY: the division keeps no buffer.
        unsafe {
            self.memory.0.lend(&[&scale], &[], |out, _| Ok(cubestep::divide(number, one, &out[0])?))
        }?;
        self.scaled_losses.fetch_add(1, Ordering::Relaxed);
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

    /// The gradient of each variable that has one, with the variable's index. There must be some.
    fn gradients(&self, grads: &GradStore) -> Result<(Vec<usize>, Vec<Tensor>)> {
        let is_scaled = self.scaled_losses.load(Ordering::Relaxed) > 0;
        if self.inner.options().get_loss_scale().is_some() && !is_scaled {
            return Err(Error::UnscaledLoss);
        }
        let mut indices = Vec::new();
        let mut fitted = Vec::new();
        for (index, variable) in self.trained() {
            if let Some(grad) = grads.get(&variable.var) {
                indices.push(index);
                fitted.push(self.fitted(variable, grad)?);
            }
        }
        if indices.is_empty() && !self.inner.has_sums() && self.trained().next().is_some() {
            return Err(Error::NoGradients);
        }
        Ok((indices, fitted))
    }

    /// The variables that have elements, with their indices. candle refuses to lock some empty tensors.
    fn trained(&self) -> impl Iterator<Item = (usize, &Variable)> {
        self.variables.iter().enumerate().filter(|(_, variable)| variable.var.elem_count() > 0)
    }

    /// Refuses a step while the averages are swapped in, or the last rate was not accepted.
    fn check_can_step(&mut self) -> Result {
        self.check_not_swapped()?;
        self.refused_rate.map_or(Ok(()), |rate| self.set_rate(rate))
    }

    /// Notes that a step has been taken on the variables `stepped`. The first step warns of the others.
    fn finish_step(&mut self, stepped: &[usize]) -> Result {
        *self.scaled_losses.get_mut() = 0;
        if !std::mem::replace(&mut self.has_stepped, true) {
            let idle = self.trained().filter(|(index, _)| stepped.binary_search(index).is_err());
            let names: Vec<_> = idle.map(|(_, variable)| &variable.name).collect();
            if !names.is_empty() {
                eprintln!(
                    "cubestep: warning: {} of {} variables had no gradient in the first step, such as {:?}; unless they are meant to be idle, look for a `detach` or an operation with no backward pass",
                    names.len(),
                    self.variables.len(),
                    &names[..names.len().min(5)],
                );
            }
        }
        self.move_idle_averages(stepped).map_err(|error| Error::IdleAverages(error.into()))
    }

    /// Lends the weights of each variable that has an average and is not among `stepped`, so that its average moves.
    pub(super) fn move_idle_averages(&mut self, stepped: &[usize]) -> Result {
        let idle = self
            .trained()
            .filter(|(index, own)| own.has_average && stepped.binary_search(index).is_err());
        let (indices, weights): (Vec<_>, Vec<_>) =
            idle.map(|(index, own)| (index, own.var.as_tensor().clone())).unzip();
        if indices.is_empty() {
            return Ok(());
        }
        let inner = &mut self.inner;
        // SAFETY: the call only reads the weights, and keeps no view of them.
        unsafe {
            self.memory.0.lend(&[], &weights, |_, weights| {
                Ok(inner.move_idle_averages(spread(&indices, weights, inner.parts().len()))?)
            })
        }
    }

    /// The trait's `step`, with this crate's own error.
    pub fn try_step(&mut self, grads: &GradStore) -> Result {
        self.check_can_step()?;
        if self.inner.has_sums() {
            self.accumulate(grads)?;
            return self.step_accumulated();
        }
        let (indices, grads) = self.gradients(grads)?;
        let weights = weights_of(&self.variables, &indices);
        let inner = &mut self.inner;
        // SAFETY: a step keeps no view of lent weights or of gradients, and never writes a gradient.
        unsafe {
            self.memory.0.lend(&weights, &grads, |weights, grads| {
                let pairs = spread(&indices, weights.iter().zip(grads), inner.parts().len());
                Ok(inner.step_lent(pairs)?)
            })
        }?;
        self.finish_step(&indices)
    }

    /// Adds one micro-batch's gradients to sums in f32, so that you can drop them and their graph.
    /// The next step adds its own gradients, steps on the sums, and clears them. See
    /// [`cubestep::Optimizer::accumulate`].
    ///
    /// With a loss scale, pass each micro-batch's loss through [`scale_loss`](Self::scale_loss).
    pub fn accumulate(&mut self, grads: &GradStore) -> Result {
        self.check_not_swapped()?;
        let (indices, grads) = self.gradients(grads)?;
        let inner = &mut self.inner;
        // SAFETY: adding keeps no view of a gradient, and never writes one.
        unsafe {
            self.memory.0.lend(&[], &grads, |_, grads| {
                Ok(inner.accumulate(spread(&indices, grads, inner.parts().len()))?)
            })
        }?;
        let scaled_losses = self.scaled_losses.get_mut();
        *scaled_losses = scaled_losses.saturating_sub(1);
        Ok(())
    }

    /// Scales `loss`, runs its backward pass, and [accumulates](Self::accumulate) the gradients.
    pub fn backward_accumulate(&mut self, loss: &Tensor) -> Result {
        self.backward_then(loss, Self::accumulate)
    }

    /// Takes a step on the [accumulated](Self::accumulate) gradients alone.
    pub fn step_accumulated(&mut self) -> Result {
        self.check_can_step()?;
        let sums = self.inner.accumulated().into_iter().enumerate();
        let indices: Vec<_> = sums.filter_map(|(index, sum)| sum.and(Some(index))).collect();
        let weights = weights_of(&self.variables, &indices);
        let inner = &mut self.inner;
        // SAFETY: a step keeps no view of lent weights.
        unsafe {
            self.memory.0.lend(&weights, &[], |weights, _| {
                Ok(inner.step_accumulated_lent(spread(&indices, weights, inner.parts().len()))?)
            })
        }?;
        self.finish_step(&indices)
    }

    /// Forgets the gradients that have been [accumulated](Self::accumulate) since the last step.
    pub fn discard_accumulated(&mut self) -> Result {
        Ok(self.inner.discard_accumulated()?)
    }

    fn backward_then(
        &mut self,
        loss: &Tensor,
        take: fn(&mut Self, &GradStore) -> Result,
    ) -> Result {
        if std::mem::take(self.scaled_losses.get_mut()) > 0 {
            return Err(Error::ScaledTwice);
        }
        let outcome = self.scale_loss(loss).and_then(|loss| take(self, &loss.backward()?));
        *self.scaled_losses.get_mut() = 0;
        outcome
    }
}

fn weights_of<'a>(variables: &'a [Variable], indices: &[usize]) -> Vec<&'a Tensor> {
    indices.iter().map(|&index| variables[index].var.as_tensor()).collect()
}

/// A list of `len` places, with each of `items` at its index.
fn spread<T: Clone>(
    indices: &[usize],
    items: impl IntoIterator<Item = T>,
    len: usize,
) -> Vec<Option<T>> {
    let mut places = vec![None; len];
    for (&index, item) in indices.iter().zip(items) {
        places[index] = Some(item);
    }
    places
}

impl candle_nn::Optimizer for Optimizer {
    type Config = OptimizerConfig;

    fn new(vars: Vec<Var>, config: OptimizerConfig) -> candle_core::Result<Self> {
        let numbered = vars.into_iter().enumerate().map(|(index, var)| (index.to_string(), var));
        Ok(Self::of(config, numbered.collect(), false)?)
    }

    /// Updates the variables in place. On CUDA it does not wait for the device.
    fn step(&mut self, grads: &GradStore) -> candle_core::Result<()> {
        Ok(self.try_step(grads)?)
    }

    fn backward_step(&mut self, loss: &Tensor) -> candle_core::Result<()> {
        Ok(self.backward_then(loss, Self::try_step)?)
    }

    /// The one rate, which is the default group's.
    fn learning_rate(&self) -> f64 {
        self.rate()
    }

    /// Sets the one rate, and moves the rate of every variable in proportion. If the rate is negative or
    /// not finite, the next step is an error.
    fn set_learning_rate(&mut self, lr: f64) {
        drop(self.set_rate(lr));
    }
}
