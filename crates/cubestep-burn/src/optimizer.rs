//! The optimizer that Burn's training loops call.

use std::collections::BTreeMap;
use std::path::Path;

use burn::backend::{Shape, TensorMetadata};
use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::optim::GradientsParams;
use burn::tensor::Tensor;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{Cube, CubeDevice};
use cubestep::{Checkpoint, LoadOptions, Report};
use rustc_hash::FxHashMap;

use crate::bridge::Bridge;
use crate::config::Filter;
use crate::error::{Error, Result};
use crate::owners::{Claim, Owners};
use crate::walk::{self, Taken};
use crate::{Parameter, update};

/// cubestep's optimizer for a Burn module, from [`Config::init`](crate::Config::init).
///
/// State is kept by each parameter's path, which is also its name in reports and checkpoints. A new parameter
/// at a known path starts with new state.
pub struct Optimizer {
    inner: cubestep::Optimizer,
    device: CubeDevice,
    filters: Vec<Filter>,
    /// By path: the index of its part, and of its group's filter if it has one.
    known: FxHashMap<String, (usize, Option<usize>)>,
    owners: Owners,
    /// Whether the state came from a checkpoint.
    pub(crate) was_loaded: bool,
    /// The first failure of [`Optimizer::step`] that has not been returned yet.
    failure: Option<Error>,
}

impl Optimizer {
    pub(crate) fn new(
        inner: cubestep::Optimizer,
        device: CubeDevice,
        filters: Vec<Filter>,
        parameters: &[Parameter],
    ) -> Result<Self> {
        let mut optimizer = Self {
            inner,
            device,
            filters,
            known: FxHashMap::default(),
            owners: Owners::default(),
            was_loaded: false,
            failure: None,
        };
        optimizer.add(parameters.iter())?;
        Ok(optimizer)
    }

    /// Gives state to those of `parameters` that have none.
    fn add<'a>(&mut self, parameters: impl Iterator<Item = &'a Parameter>) -> Result {
        let new = parameters.filter(|parameter| !self.known.contains_key(&parameter.path));
        let new: Vec<_> = new
            .map(|parameter| {
                (parameter, self.filters.iter().rposition(|filter| (filter.takes)(parameter)))
            })
            .collect();
        if new.is_empty() {
            return Ok(());
        }
        self.inner.add(new.iter().map(|&(Parameter { path, shape, dtype }, filter)| {
            cubestep::Parameter::lent(path, shape.iter().product())
                .shape(shape)
                .dtype(*dtype)
                .group(group_name(&self.filters, filter))
        }))?;
        for (parameter, filter) in new {
            self.known.insert(parameter.path.clone(), (self.known.len(), filter));
        }
        Ok(())
    }

    /// Takes a step, and returns the model. `lr` is a number, or what one of Burn's schedulers gives.
    ///
    /// Weights are updated in place if nothing else holds them, so a clone of the model never changes.
    /// A step that fails returns the model as it was and prints why, and the next call of
    /// [`report`](Self::report) or [`save`](Self::save) returns the error. To get it at once, call
    /// [`try_step`](Self::try_step). Under fusion, if a weight is itself the result of a failure in Burn,
    /// all that had a gradient come back as failed.
    #[must_use = "the model is returned"]
    pub fn step<M: Module>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        model: M,
        grads: GradientsParams,
    ) -> M {
        let (model, outcome) = self.try_step(lr, model, grads);
        outcome.unwrap_or_else(|error| self.fail(error));
        model
    }

    fn fail(&mut self, error: Error) {
        self.failure.get_or_insert_with(|| {
            eprintln!("cubestep: the optimizer's step was not taken: {error}");
            error
        });
    }

    /// [`step`](Self::step), with its outcome beside the model.
    #[must_use = "the model is returned"]
    pub fn try_step<M: Module>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        model: M,
        grads: GradientsParams,
    ) -> (M, Result<(), Error>) {
        let (model, mut taken) = walk::take(model, grads, &self.device);
        let outcome = self.update(&lr.into(), &mut taken);
        (taken.put_back(model), outcome)
    }

    fn update(&mut self, lr: &ModuleLearningRate, taken: &mut Taken) -> Result {
        taken.error.take().map_or(Ok(()), Err)?;
        self.add(taken.parameters.iter().map(|(_, parameter)| parameter))?;
        let (mut parts, mut rates) = (Vec::new(), BTreeMap::new());
        for (id, Parameter { path, .. }) in &taken.parameters {
            let ((part, filter), rate) = (self.known[path], lr.lr_from_param(*id, Some(path)));
            if rates.entry(filter).or_insert(rate).to_bits() != rate.to_bits() {
                return Err(Error::LearningRate(path.clone()));
            }
            if self.owners.claim(part, *id) == Claim::Lost {
                return Err(Error::SharedPath(path.clone()));
            }
            parts.push(part);
        }
        for (filter, rate) in rates {
            self.inner.set_lr(group_name(&self.filters, filter), rate)?;
        }
        for (&part, (id, Parameter { path, shape, .. })) in parts.iter().zip(&taken.parameters) {
            // The step refuses a parameter of another length, and the state is then still needed.
            if self.inner.parts()[part].range().len() == shape.iter().product::<usize>() {
                if self.owners.claim(part, *id) == Claim::Replaces {
                    self.inner.reset_state(path)?;
                }
                self.owners.assign(part, *id);
            }
        }

        // The gradients go first, so that the weights are still whole if one of them has failed.
        let mut grads = Cube::resolve(&self.device, std::mem::take(&mut taken.grads))?;
        let shapes =
            taken.weights.iter().map(|weights| (weights.shape(), weights.dtype())).collect();
        let (weights, outcome) =
            match Cube::resolve(&self.device, std::mem::take(&mut taken.weights)) {
                Ok(mut weights) => {
                    let outcome = update::step(&mut self.inner, &parts, &mut weights, &mut grads);
                    (weights, outcome)
                }
                Err(error) => (Vec::new(), Err(error)),
            };
        taken.weights = Cube::wrap(&self.device, shapes, weights);
        outcome
    }

    /// The one number that the next loss must be multiplied by, under a [`LossScale`](crate::LossScale).
    /// It is a copy that is made on the device, so nothing waits. It has autodiff off.
    pub fn loss_scale(&self) -> Tensor<1> {
        let (scale, shape) = (self.inner.loss_scale(), Shape::new([1]));
        let live = CubeTensor::new_contiguous(
            self.device.client(),
            self.device.clone(),
            shape.clone(),
            scale.handle().0.clone(),
            burn::tensor::DType::F32,
        );
        Tensor::from_primitive::<Cube>(
            Cube::wrap(
                &self.device,
                vec![(shape, live.dtype)],
                vec![update::copy(scale.device(), &live)],
            )
            .remove(0),
        )
    }

    /// Waits for the device, and reads what the last step found.
    pub fn report(&mut self) -> Result<Report, Error> {
        self.failure.take().map_or(Ok(()), Err)?;
        Ok(self.inner.report()?)
    }

    /// Saves the state, for a file beside Burn's record of the model, which has the weights.
    ///
    /// If an earlier [`step`](Self::step) failed, the file is still written, and then that error is returned.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.inner.save(path, &BTreeMap::new())?;
        self.failure.take().map_or(Ok(()), Err)
    }

    /// Restores what [`save`](Self::save) wrote. The same parameters must require a gradient.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.restore(&mut Checkpoint::open(path)?)
    }

    pub(crate) fn restore(&mut self, checkpoint: &mut Checkpoint) -> Result {
        self.inner.restore(checkpoint, &LoadOptions::new())?;
        // Loading a model's record may have changed its ids.
        (self.owners, self.was_loaded) = (Owners::default(), true);
        Ok(())
    }

    /// cubestep's own optimizer, to read the state or the groups.
    pub fn inner(&self) -> &cubestep::Optimizer {
        &self.inner
    }

    /// Multiplies the gradients as they are read: see [`cubestep::Optimizer::set_grad_scale`].
    pub fn set_grad_scale(&mut self, grad_scale: f64) -> Result<(), Error> {
        Ok(self.inner.set_grad_scale(grad_scale)?)
    }
}

fn group_name(filters: &[Filter], filter: Option<usize>) -> &str {
    filter.map_or(cubestep::Optimizer::DEFAULT_GROUP, |index| &filters[index].group)
}

impl std::fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.inner.fmt(f)
    }
}
