//! cubestep's own optimizer, which goes to the fusion thread for steps and comes back for all else.

use std::sync::{Arc, Mutex, OnceLock};

use burn_cubecl::Cube;
use burn_cubecl::tensor::CubeTensor;
use cubestep::Buffer;
use cubestep::adapter::OptimizerExt;

use crate::error::{Error, Result, or_stop};
use crate::tensors::{
    Bridge, Primitive, Queue, adopt, between_streams, fit, locked, writable_copy,
};

/// One step's tensors, by their index in the optimizer, and the learning rate of each.
pub(crate) struct Job {
    pub tensors: Vec<usize>,
    /// Empty to keep the rates as they are.
    pub rates: Vec<f64>,
    pub kind: JobKind,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum JobKind {
    /// A step on the gradients that come with the job.
    Plain,
    /// A step on the accumulated gradients. No gradients come with the job.
    Summed,
    /// Further tensors of the step that the last job began.
    #[cfg_attr(
        not(feature = "train"),
        expect(dead_code, reason = "only a `Learner` steps in pieces")
    )]
    LaterPiece,
}

pub(crate) struct Engine {
    pub queue: Arc<Queue>,
    /// Empty while tasks may need the optimizer, which is then in `shared`.
    here: OnceLock<cubestep::Optimizer>,
    shared: Arc<Handover>,
    /// The number of steps that have been queued.
    queued: u64,
}

#[derive(Default)]
struct Handover {
    optimizer: Mutex<Option<cubestep::Optimizer>>,
    /// The gradients of the step that comes next, with its number.
    grads: Mutex<Option<(u64, Vec<CubeTensor>)>>,
    /// The number of steps that have been dealt with.
    done: Mutex<u64>,
    failure: Failure,
}

/// The first failure of a step that has not been returned yet. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct Failure(Arc<Mutex<Option<Error>>>);

impl Failure {
    pub fn take(&self) -> Result {
        locked(&self.0).take().map_or(Ok(()), Err)
    }
}

impl Handover {
    fn fail(&self, error: Error) {
        locked(&self.failure.0).get_or_insert_with(|| {
            match error {
                Error::IdleAverages(_) => eprintln!("cubestep: {error}"),
                _ => eprintln!("cubestep: the optimizer's step was not taken: {error}"),
            }
            error
        });
    }

    /// Notes that the first `count` steps will never run if they have not, since their weights had failed.
    fn give_up_on(&self, count: u64) {
        if std::mem::replace(&mut *locked(&self.done), count) < count {
            self.fail(Error::failed_input());
        }
    }

    /// Runs step `number` on the gradients that the task before it left.
    fn run(
        &self,
        number: u64,
        step: impl FnOnce(&mut cubestep::Optimizer, Vec<CubeTensor>) -> Result,
    ) -> Result {
        self.give_up_on(number);
        let grads = locked(&self.grads).take().filter(|&(own, _)| own == number);
        let outcome = match (locked(&self.optimizer).as_mut(), grads) {
            (Some(optimizer), Some((_, grads))) => step(optimizer, grads),
            _ => Err(Error::failed_input()),
        };
        *locked(&self.done) = number + 1;
        outcome
    }
}

impl Engine {
    pub fn new(optimizer: cubestep::Optimizer, queue: Queue) -> Self {
        Self { queue: Arc::new(queue), here: optimizer.into(), shared: Arc::default(), queued: 0 }
    }

    /// The optimizer, once all its tasks have run. It does not wait for the device.
    pub fn get(&self) -> &cubestep::Optimizer {
        self.fetch(|| self.queue.wait())
    }

    fn fetch(&self, wait: impl FnOnce() -> Result) -> &cubestep::Optimizer {
        self.here.get_or_init(|| {
            wait().unwrap_or_else(|error| self.fail(error));
            self.shared.give_up_on(self.queued);
            locked(&self.shared.optimizer)
                .take()
                .expect("the optimizer is in one of its two places")
        })
    }

    pub fn get_mut(&mut self) -> &mut cubestep::Optimizer {
        self.get();
        self.here.get_mut().expect("the optimizer has just been fetched")
    }

    /// Prints `error` and keeps it, unless an earlier one is kept.
    pub fn fail(&self, error: Error) {
        self.shared.fail(error);
    }

    /// Returns the kept error, if any is known by now.
    pub fn take_failure(&self) -> Result {
        self.shared.failure.take()
    }

    pub fn failure(&self) -> Failure {
        self.shared.failure.clone()
    }

    /// Returns the kept error, once every queued step has had its chance to fail.
    pub fn settle(&self) -> Result {
        self.get();
        self.take_failure()
    }

    fn lend(&mut self) -> Arc<Handover> {
        if let Some(optimizer) = self.here.take() {
            *locked(&self.shared.optimizer) = Some(optimizer);
        }
        self.shared.clone()
    }

    /// Queues a look at the optimizer, after the steps so far.
    pub fn look(&mut self, look: impl FnOnce(&cubestep::Optimizer) + Send + 'static) {
        let shared = self.lend();
        self.queue
            .consume(Vec::new(), move |_| locked(&shared.optimizer).as_ref().map_or((), look));
    }

    /// Queues a move of the averages of `tensors`, which had no gradient in the last step, towards their `weights`.
    pub fn move_idle_averages(&mut self, tensors: Vec<usize>, weights: Vec<Primitive>) {
        let shared = self.lend();
        let queue = self.queue.clone();
        self.queue.consume(weights, move |weights| {
            if let Some(optimizer) = locked(&shared.optimizer).as_mut() {
                let lend = || lend_idle(optimizer, &queue, &tensors, &weights);
                let outcome = between_streams(&queue, weights.iter(), lend);
                outcome.unwrap_or_else(|error| shared.fail(Error::IdleAverages(error.into())));
            }
        });
        Cube::start(&self.queue.device);
    }

    /// Queues the first half of a step, and returns its number. The gradients have a task of their own, so that the
    /// weights stay whole if a gradient has failed.
    fn hand_over(&self, grads: Vec<Primitive>) -> u64 {
        let shared = self.shared.clone();
        let number = self.queued;
        self.queue.consume(grads, move |grads| *locked(&shared.grads) = Some((number, grads)));
        number
    }

    /// Queues a step, and returns the new weights. If the step fails, they have the old values, and the error
    /// goes to `refused`, or else is kept.
    pub fn step(
        &mut self,
        job: Job,
        weights: Vec<Primitive>,
        grads: Vec<Primitive>,
        refused: Option<std::sync::mpsc::Sender<Result>>,
    ) -> Vec<Primitive> {
        let number = self.hand_over(grads);
        let shared = self.lend();
        let queue = self.queue.clone();
        self.queued += 1;
        let weights = self.queue.replace(weights, move |mut weights| {
            let outcome = shared.run(number, |optimizer, grads| {
                step_values(optimizer, &queue, &job, &mut weights, &grads)
            });
            match refused {
                Some(sender) => drop(sender.send(outcome)),
                None => outcome.unwrap_or_else(|error| shared.fail(error)),
            }
            weights
        });
        Cube::start(&self.queue.device);
        weights
    }

    /// Queues a step on buffers that the model's tensors keep, unless an earlier step or this one is known to fail.
    pub fn step_in_place(
        &mut self,
        mut job: Job,
        weights: Vec<Buffer>,
        grads: Vec<Primitive>,
    ) -> Result {
        let number = self.hand_over(grads);
        self.queue.barrier()?;
        self.fetch(|| Ok(()));
        let grads = locked(&self.shared.grads).take();
        self.take_failure()?;
        let (_, grads) = grads.ok_or_else(Error::failed_input)?;
        self.get_mut().set_lrs(&job.tensors, &std::mem::take(&mut job.rates))?;

        let shared = self.lend();
        let queue = self.queue.clone();
        *locked(&shared.grads) = Some((number, grads));
        self.queued += 1;
        self.queue.consume(Vec::new(), move |_| {
            let outcome = shared.run(number, |optimizer, grads| {
                between_streams(&queue, grads.iter(), || {
                    step_buffers(optimizer, &queue, &job, &weights, &grads)
                })
            });
            outcome.unwrap_or_else(|error| shared.fail(error));
        });
        Cube::start(&self.queue.device);
        Ok(())
    }
}

/// No step follows a run's last, so only this keeps its failure from going unnoticed.
impl Drop for Engine {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            or_stop(self.settle());
        }
    }
}

fn lend_idle(
    optimizer: &mut cubestep::Optimizer,
    queue: &Queue,
    tensors: &[usize],
    weights: &[CubeTensor],
) -> Result {
    let device = &queue.pinned;
    let mut lent = vec![None; optimizer.parts().len()];
    for (&tensor, own) in tensors.iter().zip(weights) {
        lent[tensor] = Some(adopt(device, fit(device, queue.stream, own).as_ref().unwrap_or(own))?);
    }
    Ok(optimizer.move_idle_averages(lent.iter().map(Option::as_ref))?)
}

/// Steps `weights` in place where nothing else holds them, and replaces the others with stepped copies.
fn step_values(
    optimizer: &mut cubestep::Optimizer,
    queue: &Queue,
    job: &Job,
    weights: &mut [CubeTensor],
    grads: &[CubeTensor],
) -> Result {
    let device = &queue.pinned;
    let copies = between_streams(queue, weights.iter().chain(grads), || {
        let copies: Vec<_> = weights.iter().map(|weights| writable_copy(queue, weights)).collect();
        let buffers = copies
            .iter()
            .zip(&*weights)
            .map(|(copy, own)| adopt(device, copy.as_ref().unwrap_or(own)));
        step_buffers(optimizer, queue, job, &buffers.collect::<Result<Vec<_>>>()?, grads)
            .map(|()| copies)
    })?;
    // Not before: a copy may have failed, and then the model keeps what it had.
    for (weights, copy) in weights.iter_mut().zip(copies) {
        if let Some(copy) = copy {
            *weights = copy;
        }
    }
    Ok(())
}

fn step_buffers(
    optimizer: &mut cubestep::Optimizer,
    queue: &Queue,
    job: &Job,
    weights: &[Buffer],
    grads: &[CubeTensor],
) -> Result {
    optimizer.set_lrs(&job.tensors, &job.rates)?;
    if job.kind == JobKind::Summed {
        let mut lent = vec![None; optimizer.parts().len()];
        for (&tensor, weights) in job.tensors.iter().zip(weights) {
            lent[tensor] = Some(weights);
        }
        return Ok(optimizer.step_accumulated_lent(lent)?);
    }
    // Sums that a failed step has left belong to no later step.
    if optimizer.has_sums() {
        optimizer.discard_accumulated()?;
    }
    let device = &queue.pinned;
    let mut pairs = vec![None; optimizer.parts().len()];
    for ((&tensor, weights), grad) in job.tensors.iter().zip(weights).zip(grads) {
        pairs[tensor] = Some((
            weights,
            adopt(device, fit(device, queue.stream, grad).as_ref().unwrap_or(grad))?,
        ));
    }
    let pairs = pairs.iter().map(|pair| pair.as_ref().map(|(weights, grad)| (*weights, grad)));
    Ok(match job.kind {
        JobKind::LaterPiece => optimizer.continue_step_lent(pairs),
        _ => optimizer.step_lent(pairs),
    }?)
}
