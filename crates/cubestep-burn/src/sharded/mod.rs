//! Data-parallel training, with the optimizer's state sharded over MPI ranks.

mod broadcast;
mod inner;
mod untrained;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use burn::module::{Module, ParamId};
use burn::tensor::Gradients;
use burn_cubecl::Cube;
use cubestep::adapter::OptimizerExt;
use cubestep::checkpoint::Loaded;
use cubestep::{AnyRule, Assignment, Buffer, Device, LoadOptions, Overview, Report, SaveOptions};
use cubestep_mpi::mpi::traits::Communicator;
use cubestep_mpi::{Config, Tensor};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::config::OptimizerConfig;
use crate::error::{Error, Result};
use crate::optimizer::{LossScaler, Scale};
use crate::tensors::{Bridge, Fixed, Queue, adopt, between_streams, fit};
use crate::walk::{self, Census, Gathered, Parameter};
use broadcast::{all_succeed, with_untrained_of_first};
pub use inner::ShardedInner;
use untrained::{Contents, Statistic, map_untrained};

/// One rank's optimizer for a Burn module, from [`OptimizerConfig::init_sharded`].
///
/// It overwrites the model's weights, as [`step_in_place`](crate::Optimizer::step_in_place) does,
/// so clones of the model change too. Make and use it on the thread that trains, which must be one
/// that may call MPI.
pub struct ShardedOptimizer {
    inner: ShardedInner,
    /// It has autodiff off.
    device: burn::tensor::Device,
    config: OptimizerConfig,
    /// For each trained parameter, its index in `inner` and the identity of the tensor that steps
    /// update.
    parameters: FxHashMap<ParamId, (usize, u64)>,
    /// The identity of each untrained float tensor, as `init_sharded` left it.
    untrained: FxHashMap<ParamId, u64>,
    /// Whether some step has had gradients on this rank.
    has_stepped: bool,
}

fn untrained_identities(model: &impl Module) -> FxHashMap<ParamId, u64> {
    walk::untrained(model).iter().map(|(&id, tensor)| (id, Cube::identity(tensor))).collect()
}

/// Dense copies of the weights of `parameters`, which steps can overwrite, and a tensor of
/// `cubestep-mpi` for each copy. `groups` is an optimizer that has the recipe's groups.
fn fixed_tensors(
    model: &impl Module,
    parameters: &[Parameter],
    assignments: Vec<Assignment>,
    groups: &cubestep::Optimizer,
    queue: &Queue,
) -> Result<(Vec<Fixed>, Vec<Tensor>)> {
    let mut trained = walk::trained(model);
    let weights = parameters.iter().zip(&assignments).map(|(parameter, chosen)| {
        parameter.check_axis(groups, &chosen.group)?;
        trained.remove(&parameter.id).ok_or_else(|| Error::Replaced(parameter.path.clone()))
    });
    let copies = queue.fix(weights.collect::<Result<_>>()?)?;
    let mut tensors = Vec::new();
    for ((parameter, copy), chosen) in parameters.iter().zip(&copies).zip(assignments) {
        let tensor = Tensor::new(&parameter.path, &adopt(&queue.pinned, &copy.buffer)?);
        tensors.push(tensor.shape(&parameter.shape).assigned(chosen));
    }
    Ok((copies, tensors))
}

impl OptimizerConfig {
    /// An optimizer for each of `model`'s parameters that requires a gradient, with the state
    /// sharded over the ranks of `communicator`. It gives the whole model the values that it has on
    /// rank 0, with its frozen parameters and running statistics.
    ///
    /// `sharding` chooses the transport, the buckets and the timeout: `|config| config` keeps the
    /// defaults. All ranks must make this call, with the same model and settings.
    pub fn init_sharded<M: Module>(
        self,
        model: &mut M,
        communicator: &impl Communicator,
        sharding: impl FnOnce(Config) -> Config,
    ) -> Result<ShardedOptimizer, Error> {
        let config = sharding(Config::from(self.recipe.clone()));
        let prepare = || -> Result<_> {
            let (census, (burn_device, device)) = Census::of(model)?;
            let assignments = self.resolve(&census)?;
            let own_device = Device::from_client(device.client())?;
            let empty = cubestep::Optimizer::with_recipe(&own_device, &self.recipe)?;
            let queue = Queue::new(device, empty.loss_scale());
            let (copies, tensors) =
                fixed_tensors(model, &census.trained, assignments, &empty, &queue)?;
            Ok((tensors, census, burn_device, queue, copies))
        };
        let (tensors, census, burn_device, queue, copies) = prepare()
            .inspect_err(|error| config.clone().refuse_init(communicator, error.to_string()))?;
        let optimizer = config.init(communicator, &queue.pinned, tensors)?;
        let shared = with_untrained_of_first(model, communicator)?;
        let untrained = all_succeed(communicator, Contents::of(&shared, |_| false))?;
        let queue = Arc::new(queue);
        let named = census.trained.iter().map(|parameter| (&*parameter.path, parameter));
        let inner = ShardedInner {
            scale: Scale::new(queue.clone(), optimizer.local(), &census.trained),
            optimizer,
            queue,
            layout: census.torch_layout(named),
            untrained,
            has_changed: false,
        };

        let mut sharded = ShardedOptimizer {
            inner,
            device: burn_device,
            config: self,
            parameters: FxHashMap::default(),
            untrained: untrained_identities(&shared),
            has_stepped: false,
        };
        *model = sharded.take_on(shared, &census.trained, copies);
        Ok(sharded)
    }
}

impl ShardedOptimizer {
    /// Takes a step on the mean of the ranks' gradients, and waits for its report. All ranks must
    /// make this call, with the same `lr`, and it fails on all of them or on none.
    ///
    /// With a [loss scale](crate::LossScale), pass each loss through the [`scaler`](Self::scaler),
    /// or multiply it by [`loss_scale`](Self::loss_scale). A step whose loss was not scaled is
    /// refused.
    pub fn step(
        &mut self,
        lr: f64,
        model: &mut impl Module,
        grads: Gradients,
    ) -> Result<Report, Error> {
        let grads = self.gradients(model, grads);
        self.step_on(lr, grads)
    }

    /// Adds one micro-batch's gradients to this rank's sums in f32, as
    /// [`Optimizer::accumulate`](crate::Optimizer::accumulate) does. It sends nothing to other ranks.
    pub fn accumulate(&mut self, model: &impl Module, grads: Gradients) -> Result<(), Error> {
        let grads = self.gradients(model, grads)?;
        let queue = self.inner.queue.clone();
        between_streams(&queue, [].into_iter(), || Ok(self.inner.accumulate(&grads)?))
    }

    /// A [`step`](Self::step) on the [accumulated](Self::accumulate) gradients alone.
    pub fn step_accumulated(&mut self, lr: f64) -> Result<Report, Error> {
        let grads = self.inner.queue.barrier().map(|()| vec![None; self.parameters.len()]);
        self.step_on(lr, grads)
    }

    fn step_on(&mut self, lr: f64, grads: Result<Vec<Option<Buffer>>>) -> Result<Report> {
        let grads = grads.and_then(|grads| Ok(self.inner.set_learning_rate(lr).map(|()| grads)?));
        let grads = self.inner.on_all_ranks(grads)?;
        let queue = self.inner.queue.clone();
        between_streams(&queue, [].into_iter(), || Ok(self.inner.step(&grads)?))
    }

    /// Starts to train each parameter of `model` that requires a gradient and that the optimizer does not
    /// have yet, from its values on rank 0. All ranks must call it.
    pub fn add<M: Module>(&mut self, model: &mut M) -> Result<(), Error> {
        let prepare = || -> Result<_> {
            let (census, _) = Census::of(model)?;
            let is_new = |parameter: &&Parameter| !self.parameters.contains_key(&parameter.id);
            let new: Vec<_> = census.trained.iter().filter(is_new).cloned().collect();
            let assignments = new.iter().map(|parameter| self.config.assign(parameter, None));
            let assignments = assignments.collect::<Result<_>>()?;
            let fixed =
                fixed_tensors(model, &new, assignments, self.inner.local(), &self.inner.queue)?;
            self.inner.queue.barrier()?;
            Ok((census, new, fixed))
        };
        let prepared = prepare();
        let (census, new, (copies, tensors)) = self.inner.on_all_ranks(prepared)?;
        self.inner.add(tensors)?;

        let held: FxHashSet<_> =
            self.inner.local().parts().iter().map(|part| part.name()).collect();
        let named = census.parameters().map(|parameter| (&*parameter.path, parameter));
        let layout = census.torch_layout(named.filter(|(name, _)| held.contains(name)));
        self.inner.layout = layout;
        for parameter in &new {
            self.untrained.remove(&parameter.id);
            self.inner.untrained.frozen_sums.remove(&parameter.path);
        }
        *model = self.take_on(model.clone(), &new, copies);
        Ok(())
    }

    /// Notes that steps update `copies` for `parameters`, and returns `model` with those copies.
    fn take_on<M: Module>(&mut self, model: M, parameters: &[Parameter], copies: Vec<Fixed>) -> M {
        for (parameter, copy) in parameters.iter().zip(&copies) {
            let index = self.parameters.len();
            self.parameters.insert(parameter.id, (index, Cube::identity(&copy.tensor)));
        }
        let new =
            parameters.iter().zip(copies).map(|(parameter, copy)| (parameter.id, copy.tensor));
        walk::replace(model, true, new)
    }

    /// What each parameter is trained with. It prints as a table.
    pub fn overview(&self) -> Overview {
        self.inner.overview()
    }

    /// The gradient of each tensor, once all of Burn's work on the model is queued.
    fn gradients(&mut self, model: &impl Module, grads: Gradients) -> Result<Vec<Option<Buffer>>> {
        let (Gathered { parameters, weights, grads, unreached, error, .. }, _) =
            walk::visit_with_gradients(model, grads, &self.device);
        let scaled = self.inner.scale.check_step(&parameters);
        error.map_or(scaled, Err)?;
        if !parameters.is_empty() && !std::mem::replace(&mut self.has_stepped, true) {
            walk::warn_of_unreached(&parameters, &unreached);
        }
        if !self.inner.has_changed && !self.untrained.is_empty() {
            let now = untrained_identities(model);
            self.inner.has_changed =
                self.untrained.iter().any(|(id, old)| now.get(id) != Some(old));
        }
        let indices = parameters.iter().zip(weights).map(|(parameter, weights)| {
            match self.parameters.get(&parameter.id) {
                Some(&(index, identity)) if identity == Cube::identity(&weights) => Ok(index),
                _ => Err(Error::Replaced(parameter.path.clone())),
            }
        });
        let indices = indices.collect::<Result<Vec<_>>>()?;
        let queue = &self.inner.queue;
        let grads = queue.buffers(grads)?;
        let mut buffers = vec![None; self.parameters.len()];
        queue.barrier()?;
        between_streams(queue, grads.iter(), || {
            for (index, grad) in indices.into_iter().zip(&grads) {
                let dense = fit(&queue.pinned, queue.stream, grad);
                buffers[index] = Some(adopt(&queue.pinned, dense.as_ref().unwrap_or(grad))?);
            }
            Ok(buffers)
        })
    }

    /// What multiplies a loss by this optimizer's [loss scale](crate::LossScale), with no wait.
    pub fn scaler(&self) -> LossScaler {
        LossScaler::new(&self.inner.scale)
    }

    /// Waits for the device, and returns the number that the next loss must be multiplied by. Call
    /// it anew for each step. To log the scale, use the step's report.
    pub fn loss_scale(&self) -> Result<f32, Error> {
        self.inner.scale.note_read();
        Ok(self.inner.local().loss_scale().read()?[0])
    }

    /// Replaces a group's settings, as [`Optimizer::set_group`](crate::Optimizer::set_group) does.
    /// Every rank must give the same settings before the next step.
    pub fn set_group(&mut self, name: &str, rule: impl Into<AnyRule>) -> Result<(), Error> {
        Ok(self.inner.set_group_but_rate(name, rule)?)
    }

    /// Saves the state, the trained weights, and rank 0's running statistics and `metadata`, in a
    /// `folder` that all ranks see. Of frozen parameters it saves checksums. All ranks must call
    /// it.
    pub fn save(
        &mut self,
        model: &impl Module,
        folder: impl AsRef<Path>,
        metadata: &BTreeMap<String, String>,
    ) -> Result<(), Error> {
        self.save_with(model, folder, &metadata.clone().into())
    }

    /// [`save`](Self::save), with options such as the compact form.
    pub fn save_with(
        &mut self,
        model: &impl Module,
        folder: impl AsRef<Path>,
        options: &SaveOptions,
    ) -> Result<(), Error> {
        let untrained = self.untrained_of(model);
        self.inner.save_model(folder.as_ref(), options, untrained)
    }

    /// Loads what [`save`](Self::save) wrote into the optimizer and `model`, and returns the
    /// metadata. It is an error if a frozen parameter has other values than it had. All ranks must
    /// call it.
    pub fn load(
        &mut self,
        model: &mut impl Module,
        path: impl AsRef<Path>,
    ) -> Result<BTreeMap<String, String>, Error> {
        Ok(self.restore(model, path, &LoadOptions::new())?.metadata)
    }

    /// [`load`](Self::load), with options. `keep_weights` leaves the whole model as it is.
    pub fn restore(
        &mut self,
        model: &mut impl Module,
        path: impl AsRef<Path>,
        options: &LoadOptions,
    ) -> Result<Loaded, Error> {
        let untrained = self.untrained_of(model);
        let untrained = self.inner.on_all_ranks(untrained)?;
        let (loaded, statistics) =
            self.inner.restore_model(path.as_ref(), options, |_| Ok(untrained))?;
        *model =
            map_untrained(model, |tensor| Ok(statistics.get(tensor.path).map(Statistic::data)))?;
        Ok(loaded)
    }

    /// The untrained tensors of `model`, which must have the weights that this optimizer updates.
    /// Afterwards, Burn has no work queued on those weights.
    fn untrained_of(&self, model: &impl Module) -> Result<Contents> {
        let (census, _) = Census::of(model)?;
        let weights = walk::trained(model);
        for parameter in &census.trained {
            let held = self.parameters.get(&parameter.id).map(|&(_, identity)| identity);
            if held != weights.get(&parameter.id).map(Cube::identity) {
                return Err(Error::Replaced(parameter.path.clone()));
            }
        }
        // A parameter that has been frozen since `init_sharded` is still in the checkpoint.
        let held: FxHashSet<_> =
            self.inner.local().parts().iter().map(|part| part.name()).collect();
        let untrained = Contents::of(model, |path| held.contains(path))?;
        self.inner.queue.barrier()?;
        Ok(untrained)
    }

    /// The optimizer of `cubestep-mpi`, to swap the averages or to change the clipping. Each step
    /// sets its one rate.
    pub fn inner(&mut self) -> Result<&mut ShardedInner, Error> {
        self.inner.queue.barrier()?;
        Ok(&mut self.inner)
    }
}

impl std::fmt::Debug for ShardedOptimizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.inner.fmt(f)
    }
}
