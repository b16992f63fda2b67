//! The step that returns a new model, and the step in place.

use std::sync::mpsc;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Module, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::Gradients;
use burn_cubecl::Cube;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Optimizer;
use super::engine::{Job, JobKind};
use crate::error::{Error, Result, or_stop};
use crate::tensors::{Bridge, Primitive, adopt};
use crate::walk::{self, Census, Gathered, Parameter};

/// The learning rate of each of `parameters`.
pub(crate) fn rates(lr: &ModuleLearningRate, parameters: &[Parameter]) -> Vec<f64> {
    parameters
        .iter()
        .map(|parameter| lr.lr_from_param(parameter.id, Some(&parameter.path)))
        .collect()
}

impl Optimizer {
    /// Takes a step, and returns the model. `lr` is a number, or what one of Burn's schedulers gives.
    ///
    /// With its state on a GPU, and no micro-batches, it waits neither for the device nor for Burn's fusion thread.
    /// Weights are updated in place if nothing else holds them, so a clone of the model never changes.
    ///
    /// A step that fails leaves the weights as they were, and the next call of
    /// [`report`](Self::report) or [`save`](Self::save) returns the error. To get it at once, call
    /// [`try_step`](Self::try_step). Under fusion, if a weight is itself the result of a failure in
    /// Burn, all that had a gradient come back as failed.
    ///
    /// # Panics
    ///
    /// If an earlier step has failed and no call has returned its error. Dropping the optimizer
    /// panics then too.
    #[must_use = "the model is returned"]
    pub fn step<M: Module>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        model: M,
        grads: GradientsParams,
    ) -> M {
        or_stop(self.engine.take_failure());
        let (model, outcome) = self.step_model(&lr.into(), model, grads, None);
        outcome.unwrap_or_else(|error| self.engine.fail(error));
        model
    }

    /// [`step`](Self::step), with its outcome beside the model. It waits for the fusion thread.
    /// It also returns the error of an earlier `step` that no call has returned, and then takes no
    /// step.
    #[must_use = "the model is returned"]
    pub fn try_step<M: Module>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        model: M,
        grads: GradientsParams,
    ) -> (M, Result<(), Error>) {
        if let Err(earlier) = self.engine.settle() {
            return (model, Err(earlier));
        }
        let (sender, receiver) = mpsc::channel();
        let (model, queued) = self.step_model(&lr.into(), model, grads, Some(sender));
        let waited = queued.and_then(|()| self.engine.queue.wait());
        (model, waited.and_then(|()| receiver.try_recv().unwrap_or(Err(Error::failed_input()))))
    }

    fn step_model<M: Module>(
        &mut self,
        lr: &ModuleLearningRate,
        model: M,
        grads: GradientsParams,
        refused: Option<mpsc::Sender<Result>>,
    ) -> (M, Result) {
        let has_sums = !self.summed.is_empty();
        let grads = match has_sums {
            true => self.accumulate(&model, grads).map(|()| walk::stand_ins(&model, &self.summed)),
            false => Ok(grads),
        };
        let grads = match grads {
            Ok(grads) => grads,
            Err(error) => return (model, Err(error)),
        };
        let (model, mut gathered, places) = walk::take(model, grads, &self.device);
        let job = self.admitted_job(&mut gathered, Some(lr));
        let Gathered { weights, grads, .. } = gathered;
        match job {
            Ok(job) => {
                let stepped = job.tensors.clone();
                let model = places.apply(model, self.step_weights(job, weights, grads, refused));
                self.move_idle_averages(&model, &stepped);
                (model, Ok(()))
            }
            Err(error) => (places.apply(model, weights), Err(error)),
        }
    }

    /// The job of a step on `gathered`, with the present rates if `lr` is `None`. If there are sums, the
    /// gathered gradients only stand in for those, and are dropped.
    fn admitted_job(
        &mut self,
        gathered: &mut Gathered,
        lr: Option<&ModuleLearningRate>,
    ) -> Result<Job> {
        let is_summed = !self.summed.is_empty();
        if is_summed {
            gathered.error.take().map_or(Ok(()), Err)?;
            gathered.grads.clear();
            if gathered.parameters.len() != self.summed.len() {
                return Err(Error::Accumulated);
            }
        } else {
            self.admit(gathered)?;
        }
        let parameters = &gathered.parameters;
        let job = self.job(parameters, lr.map_or_else(Vec::new, |lr| rates(lr, parameters)))?;
        self.warn_once(parameters, &gathered.unreached);
        self.summed.clear();
        Ok(if is_summed { Job { kind: JobKind::Summed, ..job } } else { job })
    }

    /// Refuses gradients that a step cannot use, or that would train nothing or at the wrong scale.
    pub(super) fn admit(&mut self, gathered: &mut Gathered) -> Result {
        let scaled = self.check_scaled(&gathered.parameters);
        self.notice(gathered.idle.iter().copied());
        if let Some(error) = gathered.error.take() {
            return Err(error);
        }
        if gathered.parameters.is_empty() {
            return Err(Error::NoGradients);
        }
        scaled
    }

    /// Gives state to each parameter of `model` that requires a gradient and has no state yet, with what
    /// the recipe chooses for it. A step does that by itself for each parameter that has a gradient.
    pub fn add(&mut self, model: &impl Module) -> Result<(), Error> {
        let (census, (_, device)) = Census::of(model)?;
        let trained: Vec<_> = census.trained.iter().collect();
        let slots = self.roster.find(&trained)?;
        let new = trained.iter().zip(slots).filter(|(_, slot)| slot.is_none());
        let new: Vec<_> = new.map(|(&parameter, _)| parameter.clone()).collect();
        match new.first() {
            Some(first) if device != self.engine.queue.device => {
                Err(Error::Device(first.path.clone()))
            }
            Some(_) => self.claim(&new).map(drop),
            None => Ok(()),
        }
    }

    /// Refuses the gradients of `parameters`, unless their loss had the scale that a step divides
    /// by.
    pub(crate) fn check_scaled(&self, parameters: &[Parameter]) -> Result {
        self.scale.check_step(parameters)
    }

    /// In the first step that has gradients, names the `unreached` parameters.
    pub(crate) fn warn_once(&mut self, reached: &[Parameter], unreached: &[(ParamId, String)]) {
        if !reached.is_empty() && !std::mem::replace(&mut self.has_stepped, true) {
            walk::warn_of_unreached(reached, unreached);
        }
    }

    /// Queues a step, and returns the new weights.
    pub(crate) fn step_weights(
        &mut self,
        job: Job,
        weights: Vec<Primitive>,
        grads: Vec<Primitive>,
        refused: Option<mpsc::Sender<Result>>,
    ) -> Vec<Primitive> {
        job.tensors.iter().for_each(|&slot| self.roster.slots[slot].fixed = None);
        self.engine.step(job, weights, grads, refused)
    }

    /// Takes note of other parameters of the model than those of the next [`job`](Self::job).
    pub(crate) fn notice(&mut self, ids: impl IntoIterator<Item = ParamId>) {
        self.roster.notice(ids);
    }

    fn claim(&mut self, parameters: &[Parameter]) -> Result<Vec<usize>> {
        // Loading a model gives it other ids. So a parameter that thaws has the group that `init` saw it in.
        let frozen = self.census.frozen.iter().map(|parameter| (&parameter.path, parameter));
        let frozen: FxHashMap<_, _> = frozen.collect();
        let assign = |parameter: &Parameter| {
            let seen = frozen.get(&parameter.path).filter(|seen| seen.shape == parameter.shape);
            self.config.assign(seen.copied().unwrap_or(parameter), None)
        };
        self.roster.claim(self.engine.get_mut(), assign, parameters)
    }

    /// Finds the state of each of `parameters`. It waits for the fusion thread only if one of them is new.
    pub(crate) fn job(&mut self, parameters: &[Parameter], rates: Vec<f64>) -> Result<Job> {
        let tensors =
            match parameters.iter().map(|parameter| self.roster.claimed_by(parameter.id)).collect()
            {
                Some(tensors) => tensors,
                None => self.claim(parameters)?,
            };
        for (&slot, Parameter { path, shape, .. }) in tensors.iter().zip(parameters) {
            let old = &self.roster.slots[slot].parameter.shape;
            if old.num_elements() != shape.num_elements() {
                return Err(Error::Reshaped(path.clone(), old.to_vec(), shape.to_vec()));
            }
        }
        Ok(Job { tensors, rates, kind: JobKind::Plain })
    }

    /// Takes a step that overwrites `model`'s weights, with the gradients of a backward pass. It makes no new tensors
    /// and no new autodiff leaves, so it costs the host less than [`step`](Self::step) does.
    ///
    /// **Clones change too.** The first call gives the model weights of its own, and so does the first call after
    /// you replace a parameter. Whatever is taken from the model after that shares those weights, and changes with
    /// each later call: a clone, `valid()`, `val()`, a view, a record that is not yet written, and the graph of a
    /// forward pass whose backward pass has not run. Other threads must not use the model meanwhile.
    ///
    /// It waits for the fusion thread, but not for the device. If it returns an error, it has taken no step. A failure
    /// that Burn or the device reports later is returned by the next call. If there is none,
    /// dropping the optimizer panics.
    ///
    /// ```no_run
    /// # use burn::{nn::Linear, prelude::*};
    /// # fn train(mut model: Linear, x: Tensor<2>, mut optim: cubestep_burn::Optimizer) -> Result<(), cubestep_burn::Error> {
    /// let grads = model.forward(x).sum().backward();
    /// optim.step_in_place(1e-3, &mut model, grads)?;
    /// # Ok(()) }
    /// ```
    pub fn step_in_place<M: Module>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        model: &mut M,
        grads: Gradients,
    ) -> Result<(), Error> {
        if self.engine.queue.pinned.client().is_capturing() {
            return Err(Error::Capture("a capture of your own would freeze the rate and train in its warm-up; call `record`".into()));
        }
        self.step_fixed(Some(&lr.into()), model, grads).map(drop)
    }

    /// A step in place, with the present rates if `lr` is `None`. It returns the parameters that had a gradient.
    pub(super) fn step_fixed<M: Module>(
        &mut self,
        lr: Option<&ModuleLearningRate>,
        model: &mut M,
        grads: Gradients,
    ) -> Result<Vec<Parameter>> {
        let (mut gathered, mut parted) = walk::visit_with_gradients(model, grads, &self.device);
        if !self.summed.is_empty() {
            self.add_to_sums(gathered)?;
            (gathered, parted) = walk::visit_stand_ins(model, &self.summed, &self.device);
        }
        let job = self.admitted_job(&mut gathered, lr)?;
        let Gathered { parameters, weights, grads, .. } = gathered;
        self.fix(model, &job, weights, &parted)?;
        let slots = job.tensors.iter().flat_map(|&slot| &self.roster.slots[slot].fixed);
        let weights = slots.map(|(_, buffer)| buffer.clone()).collect();

        let stepped = job.tensors.clone();
        self.engine.step_in_place(job, weights, grads)?;
        self.move_idle_averages(model, &stepped);
        Ok(parameters)
    }

    /// Replaces with a dense copy each of `weights` whose buffer is not known yet, or whose places have `parted`.
    fn fix<M: Module>(
        &mut self,
        model: &mut M,
        job: &Job,
        weights: Vec<Primitive>,
        parted: &FxHashSet<ParamId>,
    ) -> Result {
        let slots = &mut self.roster.slots;
        let queue = &self.engine.queue;
        let is_loose = |(slot, weights): &(usize, Primitive)| {
            let is_known =
                slots[*slot].fixed.as_ref().is_some_and(|fixed| fixed.0 == Cube::identity(weights));
            !is_known || parted.contains(&slots[*slot].parameter.id)
        };
        let (loose, weights): (Vec<_>, Vec<_>) =
            job.tensors.iter().copied().zip(weights).filter(is_loose).unzip();
        if loose.is_empty() {
            return Ok(());
        }
        let mut new = Vec::new();
        for (slot, copy) in loose.into_iter().zip(queue.fix(weights)?) {
            slots[slot].fixed =
                Some((Cube::identity(&copy.tensor), adopt(&queue.pinned, &copy.buffer)?));
            new.push((slots[slot].parameter.id, copy.tensor));
        }
        *model = walk::replace(model.clone(), true, new.into_iter());
        Ok(())
    }
}
