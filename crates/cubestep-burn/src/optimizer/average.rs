//! A model with the averaged weights.

use burn::backend::TensorMetadata;
use burn::module::Module;

use super::Optimizer;
use crate::error::{Error, Result};
use crate::tensors::{adopt, between_streams};
use crate::walk::{self, Census};

impl Optimizer {
    /// `model.valid()`, with the [averages](crate::OptimizerConfig::average_all) in place of the weights. `model` and
    /// the optimizer stay as they are. It waits for the fusion thread, but not for the device.
    ///
    /// A parameter that has no average, or that has not had a step, has its present weights. All that the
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
