//! One optimizer's tasks, in the order in which they were asked for, from whichever thread.

use std::sync::{Mutex, mpsc};

use burn::backend::{DType, Shape, TensorMetadata};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{Cube, CubeDevice};
use burn_fusion::stream::StreamId;
use burn_ir::TensorId;
use cubestep::cubecl::future::block_on;
use cubestep::{Buffer, Device};
use rustc_hash::FxHashMap;

use super::{Bridge, Primitive, copy, copy_into, fit, locked, other_streams, packed_copies};
use crate::error::{Error, Result};

pub(crate) struct Queue {
    pub device: CubeDevice,
    /// The same device as cubestep has it, and the stream that it is pinned to.
    pub pinned: Device,
    pub stream: StreamId,
    order: Mutex<Order>,
}

#[derive(Default)]
struct Order {
    /// The stream of the last task.
    last: Option<StreamId>,
    links: FxHashMap<StreamId, Option<TensorId>>,
}

/// A tensor, and its dense buffer on the optimizer's stream. Burn never writes a buffer that is held twice.
pub(crate) struct Fixed {
    pub tensor: Primitive,
    pub buffer: CubeTensor,
}

impl Queue {
    /// `witness` is any buffer that the optimizer holds.
    pub fn new(device: CubeDevice, witness: &Buffer) -> Self {
        Self {
            device,
            pinned: witness.device().clone(),
            stream: witness.handle().0.stream,
            order: Mutex::default(),
        }
    }

    /// Queues a [task](super::bridge::Task), and returns its outputs. It waits only if the last task came from
    /// another thread.
    pub fn submit(
        &self,
        inputs: Vec<Primitive>,
        outputs: Vec<(Shape, DType)>,
        task: impl FnOnce(Vec<CubeTensor>) -> Vec<CubeTensor> + Send + 'static,
    ) -> Vec<Primitive> {
        let mut order = locked(&self.order);
        let stream = StreamId::current();
        // A task that a failure leaves undone is found when its result is needed.
        drop(self.take_turn(&mut order));
        Cube::submit(
            &self.device,
            order.links.entry(stream).or_default(),
            inputs,
            outputs,
            Box::new(task),
        )
    }

    /// Makes this thread's stream that of the last task, once another stream's tasks have run.
    fn take_turn(&self, order: &mut Order) -> Result {
        let other =
            order.last.replace(StreamId::current()).filter(|&last| last != StreamId::current());
        other.map_or(Ok(()), |other| Cube::drain(&self.device, other))
    }

    /// [`submit`](Self::submit), for a task whose outputs have the shapes and the types of its inputs.
    pub fn replace(
        &self,
        inputs: Vec<Primitive>,
        task: impl FnOnce(Vec<CubeTensor>) -> Vec<CubeTensor> + Send + 'static,
    ) -> Vec<Primitive> {
        let outputs = inputs.iter().map(|input| (input.shape(), input.dtype())).collect();
        self.submit(inputs, outputs, task)
    }

    /// [`submit`](Self::submit), for a task with no outputs.
    pub fn consume(
        &self,
        inputs: Vec<Primitive>,
        task: impl FnOnce(Vec<CubeTensor>) + Send + 'static,
    ) {
        self.submit(inputs, Vec::new(), |buffers| {
            task(buffers);
            Vec::new()
        });
    }

    /// Waits until every task has run or failed. It does not wait for the device.
    pub fn wait(&self) -> Result {
        let last = locked(&self.order).last;
        last.map_or(Ok(()), |stream| Cube::drain(&self.device, stream))
    }

    /// Must come before tasks that write a tensor in place, which fusion cannot order by itself. It runs all earlier
    /// tasks, and all that this thread has queued. The tasks then stand first in the queue, and since nothing fuses with them, nothing
    /// overtakes them.
    pub fn barrier(&self) -> Result {
        self.take_turn(&mut locked(&self.order))?;
        Cube::drain(&self.device, StreamId::current())
    }

    /// The buffers of `tensors`. It waits for the fusion thread.
    pub fn buffers(&self, tensors: Vec<Primitive>) -> Result<Vec<CubeTensor>> {
        let (sender, receiver) = mpsc::channel();
        self.consume(tensors, move |buffers| drop(sender.send(buffers)));
        self.wait()?;
        receiver.try_recv().map_err(|_| Error::failed_input())
    }

    /// Copies of `tensors`.
    pub fn copies(&self, tensors: Vec<Primitive>) -> Vec<Primitive> {
        let device = self.pinned.clone();
        self.replace(tensors, move |buffers| {
            buffers.iter().map(|buffer| copy(&device, buffer)).collect()
        })
    }

    /// Copies of `tensors`, with their buffers. It waits for the fusion thread.
    pub fn fix(&self, tensors: Vec<Primitive>) -> Result<Vec<Fixed>> {
        let (device, (sender, receiver)) = (self.pinned.clone(), mpsc::channel());
        let copies = self.replace(tensors, move |buffers| {
            let copies = packed_copies(&device, &buffers);
            let outputs = copies.as_ref().map_or(buffers, Vec::clone);
            drop(sender.send(copies));
            outputs
        });
        self.wait()?;
        let buffers = receiver.try_recv().map_err(|_| Error::failed_input())??;
        self.check(&buffers)?;
        Ok(copies
            .into_iter()
            .zip(buffers)
            .map(|(tensor, buffer)| Fixed { tensor, buffer })
            .collect())
    }

    /// Overwrites each of `targets` with its source. It waits for the fusion thread.
    pub fn overwrite<'a>(
        &self,
        targets: impl Iterator<Item = &'a Fixed>,
        sources: Vec<Primitive>,
    ) -> Result {
        if sources.is_empty() {
            return Ok(());
        }
        let targets: Vec<_> = targets.map(|target| target.buffer.clone()).collect();
        let (device, (sender, receiver)) = (self.pinned.clone(), mpsc::channel());
        self.barrier()?;
        self.consume(sources, move |sources| {
            sources
                .into_iter()
                .zip(&targets)
                .for_each(|(source, target)| copy_into(&device, source, target));
            drop(sender.send(targets));
        });
        self.wait()?;
        self.check(&receiver.try_recv().map_err(|_| Error::failed_input())?)
    }

    /// Whether the launches that wrote `buffers` were queued on the device.
    fn check(&self, buffers: &[CubeTensor]) -> Result {
        let checked = self.pinned.client().check(buffers.iter().map(|buffer| &buffer.handle));
        checked.map_err(|error| Error::Burn(error.to_string()))
    }
}

/// Runs `work`, which writes in place. CubeCL orders such a write only within its stream, so the other streams that
/// are involved are waited for, and wait for the work.
pub(crate) fn between_streams<'a, T>(
    queue: &Queue,
    tensors: impl Iterator<Item = &'a CubeTensor>,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let others = other_streams(queue.stream, tensors);
    for stream in &others {
        let synced = stream.executes(|| block_on(queue.device.client().sync()));
        synced.map_err(|error| Error::Burn(error.to_string()))?;
    }
    let result = work()?;
    if !others.is_empty() {
        queue.pinned.sync()?;
    }
    Ok(result)
}

/// A dense copy of `weights`, unless they can be written as they lie.
pub(crate) fn writable_copy(queue: &Queue, weights: &CubeTensor) -> Option<CubeTensor> {
    match weights.handle.can_mut() {
        true => fit(&queue.pinned, queue.stream, weights),
        false => Some(copy(&queue.pinned, weights)),
    }
}
