//! The averages of the weights: a model that has them, and the steps that have no gradient for a parameter.

use burn::backend::TensorMetadata;
use burn::module::Module;

use super::Optimizer;
use crate::error::{Error, Result};
use crate::tensors::{adopt, between_streams};
use crate::walk::{self, Census};

impl Optimizer {
    /// Follows a step on the slots `stepped`. It lends the weights of `model`'s other parameters that have an average,
    /// so that those averages move too.
    pub(crate) fn move_idle_averages(&mut self, model: &impl Module, stepped: &[usize]) {
        let mut is_wanted: Vec<_> = self.roster.slots.iter().map(|slot| slot.has_average).collect();
        stepped.iter().for_each(|&slot| is_wanted[slot] = false);
        if !is_wanted.contains(&true) {
            return;
        }
        let may_be_wanted = |id| self.roster.claimed_by(id).is_none_or(|slot| is_wanted[slot]);
        let mut slots = Vec::new();
        let mut weights = Vec::new();
        let chosen = walk::chosen_weights(model, &self.device, may_be_wanted);
        let parameters: Vec<_> = chosen.iter().map(|(parameter, _)| parameter).collect();
        // If the model does not say whose state is whose, `averaged` and the first gradient report that.
        let found = self.roster.find(&parameters).unwrap_or_default();
        for ((parameter, own), entry) in chosen.into_iter().zip(found) {
            let fitting = entry.filter(|entry| {
                let known = &entry.parameter;
                (known.shape.num_elements(), known.dtype)
                    == (parameter.shape.num_elements(), parameter.dtype)
            });
            let Some(slot) = fitting.and_then(|entry| self.roster.named(&entry.name)) else {
                continue;
            };
            if std::mem::take(&mut is_wanted[slot]) {
                slots.push(slot);
                weights.push(own);
            }
        }
        if !slots.is_empty() {
            self.engine.move_idle_averages(slots, weights);
        }
    }

    /// `model.valid()`, with the [averages](crate::OptimizerConfig::average_all) in place of the weights. `model` and
    /// the optimizer stay as they are. It waits for the fusion thread, but not for the device.
    ///
    /// A parameter that has no average, or whose average has not started, has its present weights. All that the
    /// optimizer trains is copied, so later steps in place leave it alone. Running statistics are those of `model`.
    ///
    /// ```no_run
    /// # use burn::{nn::Linear, prelude::*};
    /// # use cubestep_burn::{AdamW, OptimizerConfig};
    /// # fn train(model: Linear, x: Tensor<2>) -> Result<(), cubestep_burn::Error> {
    /// let optim = OptimizerConfig::new(AdamW::new()).average_all(0.999).init(&model)?;
    /// // After some steps:
    /// let y = optim.averaged(&model)?.forward(x);
    /// # Ok(()) }
    /// ```
    pub fn averaged<M: Module>(&self, model: &M) -> Result<M, Error> {
        self.engine.settle()?;
        let (queue, inner, (census, _)) = (&self.engine.queue, self.inner(), Census::of(model)?);
        let mut trained = walk::trained(model);
        let mut others = walk::untrained(model);
        // A frozen clone of a trained parameter, as in a target network, is not tied to it.
        others.retain(|id, _| !trained.contains_key(id));
        let frozen = census.frozen.iter().filter(|parameter| others.contains_key(&parameter.id));
        let parameters: Vec<_> = census.trained.iter().chain(frozen).collect();

        let mut weights = Vec::new();
        let mut places = Vec::new();
        for (parameter, slot) in parameters.iter().zip(self.roster.find(&parameters)?) {
            let id = parameter.id;
            let is_trained = trained.contains_key(&parameter.id);
            let own = trained.remove(&id).or_else(|| others.remove(&id));
            let Some((slot, own)) = slot.zip(own) else { continue };
            if own.device() != queue.device {
                return Err(Error::Device(parameter.path.clone()));
            }
            weights.push(own);
            places.push((id, is_trained, inner.has_average(&slot.name)?.then_some(&slot.name)));
        }
        if places.iter().all(|(.., average)| average.is_none()) {
            return Err(Error::NoAverage);
        }

        // Nothing else holds these copies yet, so they can be written.
        let copies = queue.fix(weights)?;
        between_streams(queue, copies.iter().map(|copy| &copy.buffer), || {
            copies.iter().zip(&places).try_for_each(|(copy, (.., average))| match average {
                Some(name) => Ok(inner.write_average(name, &adopt(&queue.pinned, &copy.buffer)?)?),
                None => Ok(()),
            })
        })?;
        let with_copies = |model, is_trained| {
            let own = places.iter().zip(&copies).filter(|(place, _)| place.1 == is_trained);
            walk::replace(model, is_trained, own.map(|(place, new)| (place.0, new.tensor.clone())))
        };
        // In this order, since `valid` hides which places are trained, and a clone shares its running statistics.
        Ok(with_copies(with_copies(model.clone(), true).valid(), false))
    }
}
