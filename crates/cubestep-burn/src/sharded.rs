//! Data-parallel training, with the optimizer's state sharded over MPI ranks.

use burn::module::{Module, ParamId};
use burn::tensor::Gradients;
use burn_cubecl::Cube;
use cubestep::{Buffer, Device, Report, Rule};
use cubestep_mpi::mpi::traits::Communicator;
use cubestep_mpi::{Config, Tensor};
use rustc_hash::FxHashMap;

use crate::config::OptimizerConfig;
use crate::error::{Error, Result};
use crate::tensors::{Bridge, Queue, adopt, between_streams, fit};
use crate::walk::{self, Gathered};

/// One rank's optimizer for a Burn module, from [`OptimizerConfig::init_sharded`].
///
/// It overwrites the model's weights, as [`step_in_place`](crate::Optimizer::step_in_place) does, so clones of the
/// model change too. Make and use it on the thread that trains, which must be one that may call MPI.
pub struct ShardedOptimizer {
    inner: cubestep_mpi::Optimizer,
    queue: Queue,
    /// It has autodiff off.
    device: burn::tensor::Device,
    config: OptimizerConfig,
    /// For each trained parameter, its index in `inner` and the identity of the tensor that steps update.
    parameters: FxHashMap<ParamId, (usize, u64)>,
}

impl OptimizerConfig {
    /// An optimizer for each of `model`'s parameters that requires a gradient, with the state sharded over the ranks
    /// of `communicator`. It gives those parameters the values that they have on rank 0. Frozen parameters and running
    /// statistics stay as each rank has them.
    ///
    /// `sharding` chooses the transport, the buckets and the timeout: `|config| config` keeps the defaults. All ranks
    /// must make this call, with the same model and settings.
    pub fn init_sharded<M: Module>(
        self,
        model: &mut M,
        communicator: &impl Communicator,
        sharding: impl FnOnce(Config) -> Config,
    ) -> Result<ShardedOptimizer, Error> {
        let config = sharding(Config::from(self.groups()).options(self.options));
        let prepare = || -> Result<_> {
            let (survey, (burn_device, device)) = self.survey(model)?;
            let empty = self.optimizer(&Device::from_client(device.client())?)?;
            let (queue, mut trained) =
                (Queue::new(device, empty.loss_scale()), walk::trained(model));
            let weights = survey.trained.iter().map(|parameter| {
                parameter.check_axis(&empty, self.group_of(parameter))?;
                trained.remove(&parameter.id).ok_or_else(|| Error::Replaced(parameter.path.clone()))
            });
            let copies = queue.fix(weights.collect::<Result<_>>()?)?;
            let tensors = survey.trained.iter().zip(&copies).map(|(parameter, copy)| {
                let tensor = Tensor::new(&parameter.path, &adopt(&queue.pinned, &copy.buffer)?);
                Ok(tensor.shape(&parameter.shape).group(self.group_of(parameter)))
            });
            Ok((tensors.collect::<Result<Vec<_>>>()?, survey, burn_device, queue, copies))
        };
        let (tensors, survey, burn_device, queue, copies) = prepare()
            .inspect_err(|error| config.clone().refuse_init(communicator, error.to_string()))?;
        let inner = config.init(communicator, &queue.pinned, tensors)?;

        let parameters = survey
            .trained
            .iter()
            .zip(&copies)
            .enumerate()
            .map(|(index, (parameter, copy))| (parameter.id, (index, Cube::identity(&copy.tensor))))
            .collect();
        let new =
            survey.trained.iter().zip(copies).map(|(parameter, copy)| (parameter.id, copy.tensor));
        *model = walk::replace(model.clone(), true, new);
        Ok(ShardedOptimizer { inner, queue, device: burn_device, config: self, parameters })
    }
}

impl ShardedOptimizer {
    /// Takes a step on the mean of the ranks' gradients, and waits for its report. All ranks must make this call, with
    /// the same `lr`, and it fails on all of them or on none.
    ///
    /// With a [loss scale](crate::LossScale), multiply each loss by [`loss_scale`](Self::loss_scale).
    pub fn step(
        &mut self,
        lr: f64,
        model: &mut impl Module,
        grads: Gradients,
    ) -> Result<Report, Error> {
        match self.prepare(lr, model, grads) {
            Ok(grads) => {
                between_streams(&self.queue, [].into_iter(), || Ok(self.inner.step(&grads)?))
            }
            Err(error) => {
                self.inner.refuse_step(error.to_string());
                Err(error)
            }
        }
    }

    /// Sets the rates, and returns the gradient of each tensor, once all of Burn's work on the model is queued.
    fn prepare(
        &mut self,
        lr: f64,
        model: &impl Module,
        grads: Gradients,
    ) -> Result<Vec<Option<Buffer>>> {
        let groups: Vec<_> = self.inner.local().groups().map(String::from).collect();
        groups
            .iter()
            .try_for_each(|group| self.inner.set_lr(group, lr * self.config.lr_factor_of(group)))?;

        let (Gathered { parameters, weights, grads, error, .. }, _) =
            walk::visit_with_gradients(model, grads, &self.device);
        error.map_or(Ok(()), Err)?;
        let indices = parameters.iter().zip(weights).map(|(parameter, weights)| {
            match self.parameters.get(&parameter.id) {
                Some(&(index, identity)) if identity == Cube::identity(&weights) => Ok(index),
                _ => Err(Error::Replaced(parameter.path.clone())),
            }
        });
        let (indices, queue) = (indices.collect::<Result<Vec<_>>>()?, &self.queue);
        let (grads, mut buffers) = (queue.buffers(grads)?, vec![None; self.parameters.len()]);
        queue.barrier()?;
        between_streams(queue, grads.iter(), || {
            for (index, grad) in indices.into_iter().zip(&grads) {
                let dense = fit(&queue.pinned, queue.stream, grad);
                buffers[index] = Some(adopt(&queue.pinned, dense.as_ref().unwrap_or(grad))?);
            }
            Ok(buffers)
        })
    }

    /// Waits for the device, and returns the number that the next loss must be multiplied by.
    pub fn loss_scale(&self) -> Result<f32, Error> {
        Ok(self.inner.local().loss_scale().read()?[0])
    }

    /// Replaces a group's settings, as [`Optimizer::set_group`](crate::Optimizer::set_group) does. Every rank must give
    /// the same settings before the next step.
    pub fn set_group(&mut self, name: &str, rule: impl Rule) -> Result<(), Error> {
        match self.config.halves_of(name, &rule) {
            Some(both) => {
                both.into_iter().try_for_each(|(name, rule)| self.inner.set_group(name, rule))
            }
            None => self.inner.set_group(name, rule),
        }
        .map_err(Into::into)
    }

    /// The optimizer of `cubestep-mpi`, to save, to load, to swap the averages or to change the clipping. Its checkpoints
    /// hold the trained weights too, and a load writes them to the model. Each step overwrites its learning rates, and
    /// it has [Muon's split](OptimizerConfig::muon) as two groups, `"muon"` and `"muon filters"`.
    pub fn inner(&mut self) -> Result<&mut cubestep_mpi::Optimizer, Error> {
        self.queue.barrier()?;
        Ok(&mut self.inner)
    }
}

impl std::fmt::Debug for ShardedOptimizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.inner.fmt(f)
    }
}
