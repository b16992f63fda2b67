//! A whole training step as one graph: the forward pass, the backward pass and the optimizer's step.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use burn::backend::{Backend, BackendGraph, TensorMetadata};
use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Module, ParamId};
use burn::tensor::{Device, Distribution, Tensor};
use burn_cubecl::Cube;
use burn_fusion::stream::StreamId;
use cubestep::adapter::{CapturedStep, OptimizerExt};
use rustc_hash::FxHashMap;

use super::Optimizer;
use super::batch::Batch;
use super::engine::Job;
use super::stepping::rates;
use crate::error::{Error, Result};
use crate::tensors::{Bridge, Fixed, Primitive, tensor_of};
use crate::walk::{self, Identities, Parameter};

/// The runs that fill fusion's plans and the memory pool before a capture, as in Burn's own `capture`.
const WARM_UPS: usize = 3;

/// A training step of a model `M` on a batch `B`, from [`Optimizer::record`].
pub struct Recording<'a, M, B> {
    /// The first field, so that the graph is dropped while the memory that it points to is still held.
    graph: Option<Graph>,
    pass: Pass<'a, M, B>,
    /// The tensors that the graph reads its batch from.
    inputs: Vec<Fixed>,
    identities: Identities,
    /// It keeps the model's tensors alive.
    _model: M,
}

struct Graph {
    launches: BackendGraph<Cube>,
    step: CapturedStep,
    /// Each replay overwrites it.
    loss: Primitive,
    /// The parameters that have a gradient, and their slots.
    parameters: Vec<Parameter>,
    slots: Vec<usize>,
}

type LossFn<'a, M, B> = Box<dyn Fn(&M, B) -> Tensor<1> + Send + 'a>;

/// A training step that leaves each of the model's tensors where it is.
struct Pass<'a, M, B> {
    loss: LossFn<'a, M, B>,
    /// Where the running statistics stay. A forward pass makes new ones, which are copied there.
    statistics: Vec<(ParamId, Fixed)>,
}

/// The loss of a pass, and the parameters that had a gradient.
type Outcome = (Primitive, Vec<Parameter>);

impl<M, B> Recording<'_, M, B> {
    /// Whether the backend has graphs. If not, a replay runs the step's operations one by one.
    pub fn is_graph(&self) -> bool {
        self.graph.is_some()
    }
}

impl<M, B> std::fmt::Debug for Recording<'_, M, B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Recording").field("is_graph", &self.is_graph()).finish_non_exhaustive()
    }
}

/// The untrained tensors of `model`. Burn's `valid` first folds in the running statistics of the last forward pass.
fn untrained(model: &impl Module) -> FxHashMap<ParamId, Primitive> {
    drop(model.valid());
    walk::untrained(model)
}

/// Runs `work`, and returns whether it drew from the device's generator. The generator goes on from a seed that it
/// gave itself.
fn draws_numbers(device: &Device, work: impl FnOnce() -> Result) -> Result<bool> {
    let draw = || {
        let data = Tensor::<1>::random([4], Distribution::Default, device).try_into_data();
        let data = data.map_err(|error| Error::Burn(error.to_string()))?;
        Ok::<_, Error>(
            data.iter::<f32>()
                .fold(0, |seed: u64, value| seed.rotate_left(16) ^ u64::from(value.to_bits())),
        )
    };
    let seed = draw()?;
    device.seed(seed);
    let first = draw()?;
    device.seed(seed);
    work()?;
    Ok(draw()? != first)
}

impl<M: Module, B> Pass<'_, M, B> {
    fn run(
        &self,
        optim: &mut Optimizer,
        lr: Option<&ModuleLearningRate>,
        model: &mut M,
        batch: B,
    ) -> Result<Outcome> {
        let loss = optim.scale.unscaled(|| (self.loss)(model, batch))?;
        let scaled = optim.options.get_loss_scale().map(|_| optim.scaler().scale(loss.clone()));
        if !loss.is_tracked() {
            return Err(Error::Capture(
                "its loss does not depend on a parameter that requires a gradient".into(),
            ));
        }
        let grads = scaled.as_ref().unwrap_or(&loss).backward();
        if !self.statistics.is_empty() {
            self.store_statistics(optim, model, &untrained(model))?;
        }
        let (loss, _) = walk::primitive(loss, "the loss")?;
        Ok((loss, optim.step_fixed(lr, model, grads)?))
    }

    /// Gives the running statistics these values, in their fixed places.
    fn store_statistics(
        &self,
        optim: &Optimizer,
        model: &mut M,
        values: &FxHashMap<ParamId, Primitive>,
    ) -> Result {
        let changed = self.statistics.iter().filter_map(|(id, home)| {
            let value = values
                .get(id)
                .filter(|value| Cube::identity(value) != Cube::identity(&home.tensor))?;
            Some((home, value.clone()))
        });
        let (homes, values): (Vec<_>, Vec<_>) = changed.unzip();
        *model = walk::replace(
            model.clone(),
            false,
            self.statistics.iter().map(|(id, home)| (*id, home.tensor.clone())),
        );
        optim.engine.queue.overwrite(homes.into_iter(), values)
    }
}

impl Optimizer {
    /// Records a whole training step as one graph, without training: `loss` of `model` on a batch, the backward
    /// pass, and a [step in place](Self::step_in_place). With a loss scale, the step scales the
    /// loss itself, and a `loss` that uses a scaler is refused.
    ///
    /// `example` gives the shapes of a batch. `loss` runs several times now, and not at all in a replay of the
    /// graph. So all that changes between steps must come from the batch or the model, and `loss` must neither read
    /// a tensor's values nor upload any. Random numbers, as in dropout, would repeat, so they are refused. To find
    /// them, this reseeds the device's generator from its own output.
    ///
    /// ```no_run
    /// # use burn::{nn::Linear, prelude::*};
    /// # fn train(mut model: Linear, batches: Vec<(Tensor<2>, Tensor<2>)>, mut optim: cubestep_burn::Optimizer) -> Result<(), cubestep_burn::Error> {
    /// let step = optim.record(&mut model, batches[0].clone(), |model, (x, y)| (model.forward(x) - y).square().mean())?;
    /// for batch in batches {
    ///     let loss = optim.replay(&step, 1e-3, &mut model, batch)?;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn record<'a, M: Module, B: Batch>(
        &mut self,
        model: &mut M,
        example: B,
        loss: impl Fn(&M, B) -> Tensor<1> + Send + 'a,
    ) -> Result<Recording<'a, M, B>, Error> {
        self.check_no_sums()?;
        let queue = self.engine.queue.clone();
        let inputs = queue.fix(self.tensors_of(&example)?)?;
        self.engine.settle()?;
        let batch = example.with(&mut inputs.iter().map(|input| input.tensor.clone()));
        let mut pass = Pass { loss: Box::new(loss), statistics: Vec::new() };
        let before = untrained(model);

        self.engine.get_mut().begin_warm_up();
        let captured =
            catch_unwind(AssertUnwindSafe(|| self.capture(&mut pass, model, &batch, &before)));
        let step = self.engine.get_mut().end_warm_up();
        // Any use of the device clears the marks that a failed capture leaves on weights and state.
        let synced = queue.pinned.sync();
        drop(model.valid());
        let restored = match &captured {
            Ok(Ok(_)) => pass.store_statistics(self, model, &before),
            _ => {
                *model = walk::replace(model.clone(), false, before.into_iter());
                Ok(())
            }
        };
        let captured = captured.unwrap_or_else(|panic| resume_unwind(panic))?;
        synced.map_err(Error::from).and(restored).and(self.engine.settle())?;

        let graph = captured.map(|(launches, (loss, parameters))| {
            let slots = parameters
                .iter()
                .filter_map(|parameter| self.roster.claimed_by(parameter.id))
                .collect();
            Graph { launches, step, loss, parameters, slots }
        });
        Ok(Recording {
            graph,
            pass,
            inputs,
            identities: Identities::of(model),
            _model: model.clone(),
        })
    }

    /// The tensors of a batch, if this thread may use them in a graph.
    fn tensors_of(&self, batch: &impl Batch) -> Result<Vec<Primitive>> {
        let queue = &self.engine.queue;
        let mut tensors = Vec::new();
        if StreamId::current() != queue.stream {
            return Err(Error::Capture("this is not the thread that made the optimizer".into()));
        }
        batch.list(&mut tensors);
        let on_device = |tensor: Option<Primitive>| match tensor {
            Some(tensor) if tensor.device() == queue.device => Ok(tensor),
            Some(_) => Err(Error::Device("the batch".into())),
            None => Err(Error::Backend("the batch".into())),
        };
        tensors.into_iter().map(on_device).collect()
    }

    /// Rehearses `pass` and captures it, if the backend has graphs. `before` has the model's untrained tensors.
    fn capture<M: Module, B: Batch>(
        &mut self,
        pass: &mut Pass<M, B>,
        model: &mut M,
        batch: &B,
        before: &FxHashMap<ParamId, Primitive>,
    ) -> Result<Option<(BackendGraph<Cube>, Outcome)>> {
        let queue = self.engine.queue.clone();
        let is_random = draws_numbers(&self.device.clone(), || {
            let (_loss, parameters) = pass.run(self, None, model, batch.clone())?;
            let Job { tensors, .. } = self.job(&parameters, Vec::new())?;
            Ok(self.engine.get_mut().separate_lrs(&tensors)?)
        })?;
        if is_random {
            return Err(Error::Capture(
                "it draws random numbers, as dropout does, and a graph would repeat them".into(),
            ));
        }
        let changed = untrained(model).into_iter().filter(|(id, new)| {
            before.get(id).is_some_and(|old| Cube::identity(old) != Cube::identity(new))
        });
        let (ids, statistics): (Vec<_>, Vec<_>) = changed.unzip();
        pass.statistics = ids.into_iter().zip(queue.fix(statistics)?).collect();
        pass.store_statistics(self, model, before)?;
        // This run uploads the step's settings and its plan, which a graph must not do.
        let mut run = || pass.run(self, None, model, batch.clone());
        run()?;

        let device = &queue.device;
        let failed = |error: burn::backend::ExecutionError| Error::Capture(error.to_string());
        if Cube::graph_prepare(device).is_err() || !queue.pinned.client().is_capturing() {
            return Ok(None);
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            // Fusion skips work whose result is gone, so each outcome is held until the sync.
            (0..WARM_UPS)
                .try_for_each(|_| run().and_then(|_outcome| Cube::sync(device).map_err(failed)))?;
            Cube::graph_start_capture(device).map_err(failed)?;
            run()
        }));
        // Stopping also ends a capture that was only prepared.
        let launches = Cube::graph_stop_capture(device).map_err(failed);
        let outcome = outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
        Ok(Some((launches?, outcome)))
    }

    /// Takes the recorded training step on `batch`, with the rate `lr` and the present settings, and returns the loss.
    /// It does not wait for the device. A batch of other shapes than the example's is stepped without the graph.
    ///
    /// It is an error if any of the model's tensors has been replaced since the recording was made, as by `step`,
    /// by loading a record or by freezing. If it returns an error, it has taken no step.
    pub fn replay<M: Module, B: Batch>(
        &mut self,
        recording: &Recording<M, B>,
        lr: impl Into<ModuleLearningRate>,
        model: &mut M,
        batch: B,
    ) -> Result<Tensor<1>, Error> {
        let (Recording { graph, pass, inputs, identities, .. }, lr) = (recording, lr.into());
        let given = self.tensors_of(&batch)?;
        let queue = self.engine.queue.clone();
        if !pass.statistics.is_empty() {
            // A forward pass since the last replay has left statistics that only this brings to light.
            drop(model.valid());
        }
        if Identities::of(model) != *identities {
            return Err(Error::StaleRecording);
        }
        let form = |tensor: &Primitive| (tensor.shape(), tensor.dtype());
        let fits = given.iter().map(form).eq(inputs.iter().map(|input| form(&input.tensor)));
        let Some(graph) = graph.as_ref().filter(|_| fits) else {
            return Ok(Tensor::from_dispatch(tensor_of(
                pass.run(self, Some(&lr), model, batch)?.0,
            )));
        };

        let job = self.job(&graph.parameters, rates(&lr, &graph.parameters))?;
        if job.tensors != graph.slots {
            return Err(Error::StaleRecording);
        }
        queue.overwrite(inputs.iter(), given)?;
        self.engine.settle()?;
        let inner = self.engine.get_mut();
        inner.set_lrs(&job.tensors, &job.rates)?;
        inner.prepare_replay(&graph.step)?;
        self.scale.forget_uses();
        // SAFETY: the recording holds the model's tensors, the inputs, the loss and the step's plan, and the
        // optimizer, which has just accepted the step as its own, holds the state. CubeCL keeps all other memory of
        // the graph from being used again. This is the stream of the capture.
        unsafe { Cube::graph_replay(&queue.device, &graph.launches) }
            .map_err(|error| Error::Burn(error.to_string()))?;
        let loss = queue.copies(vec![graph.loss.clone()]).pop().ok_or_else(Error::failed_input)?;
        Ok(Tensor::from_dispatch(tensor_of(loss)))
    }
}
