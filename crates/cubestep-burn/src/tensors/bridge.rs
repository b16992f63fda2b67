//! Runs tasks on the buffers of Burn's tensors, with fusion on or off.

use std::hash::BuildHasher;
use std::sync::Mutex;

use burn::backend::{Backend, BackendTypes, DType, ExecutionError, Shape};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{Cube, CubeBackend, CubeDevice};
use burn_fusion::stream::{Operation, StreamId};
use burn_fusion::{Fusion, FusionBackend, FusionTensor, get_client};
use burn_ir::{CustomOpIr, HandleContainer, OperationIr, TensorId, TensorIr, TensorStatus};
use rustc_hash::FxBuildHasher;

use super::locked;
use crate::error::{Error, Result};

/// A tensor of the CubeCL backend, as this build of Burn has it.
pub(crate) type Primitive = <Cube as BackendTypes>::FloatTensorPrimitive;

/// Work that gets the buffers of its inputs, and returns those of its outputs.
///
/// Under fusion it runs on the fusion thread, where it must neither use nor drop one of Burn's tensors. If an input
/// has failed, the task never runs, and its outputs have failed too.
pub(crate) type Task = Box<dyn FnOnce(Vec<CubeTensor>) -> Vec<CubeTensor> + Send>;

/// Burn's own features decide which of the two implementations `Cube` is.
pub(crate) trait Bridge: Backend {
    /// Queues `task` on this thread's stream, after the last task that was given the same `link`.
    fn submit(
        device: &Self::Device,
        link: &mut Option<TensorId>,
        inputs: Vec<Self::FloatTensorPrimitive>,
        outputs: Vec<(Shape, DType)>,
        task: Task,
    ) -> Vec<Self::FloatTensorPrimitive>;

    /// Lets the fusion thread start on what is queued.
    fn start(_device: &Self::Device) {}

    /// Waits until the fusion thread has run all that is queued on `stream`. It does not wait for the device.
    fn drain(_device: &Self::Device, _stream: StreamId) -> Result {
        Ok(())
    }

    /// A number that a tensor shares with its clones on the same thread, and with no other.
    fn identity(tensor: &Self::FloatTensorPrimitive) -> u64;
}

impl Bridge for CubeBackend {
    fn submit(
        _: &CubeDevice,
        _: &mut Option<TensorId>,
        inputs: Vec<CubeTensor>,
        _: Vec<(Shape, DType)>,
        task: Task,
    ) -> Vec<CubeTensor> {
        task(inputs)
    }

    fn identity(CubeTensor { handle, meta, .. }: &CubeTensor) -> u64 {
        let memory = handle.clone().binding().claim_key().0.value;
        FxBuildHasher.hash_one((
            memory,
            handle.offset_start,
            &meta.shape()[..],
            &meta.strides()[..],
        ))
    }
}

/// One operation for all tensors, since each operation costs the fusion thread far more than a tensor does.
impl<B> Bridge for Fusion<B>
where
    B: FusionBackend<FloatTensorPrimitive = CubeTensor>,
{
    fn submit(
        device: &B::Device,
        link: &mut Option<TensorId>,
        inputs: Vec<FusionTensor<B::FusionRuntime>>,
        outputs: Vec<(Shape, DType)>,
        task: Task,
    ) -> Vec<FusionTensor<B::FusionRuntime>> {
        let client = get_client::<B>(device);
        let inputs: Vec<_> = inputs.into_iter().map(FusionTensor::into_ir).collect();
        let outputs = outputs.into_iter();
        let outputs: Vec<_> = outputs
            .map(|(shape, dtype)| TensorIr::uninit(client.create_empty_handle(), shape, dtype))
            .collect();
        let mut description = CustomOpIr::new("cubestep", &inputs, &outputs);

        // Fusion reorders operations that share no tensor. So each task reads an id with nothing behind it, which
        // the next task frees. Unlike an output, such an id does not pass a failure on.
        let nothing =
            |id, status| TensorIr { id, status, shape: Shape::new([1]), dtype: DType::F32 };
        let own = client.create_empty_handle();
        description.inputs.push(nothing(own, TensorStatus::ReadOnly));
        description
            .inputs
            .extend(link.replace(own).map(|last| nothing(last, TensorStatus::ReadWrite)));

        let outputs = outputs.iter().map(|output| output.id).collect();
        let operation = TaskOperation::<B> {
            inputs,
            outputs,
            task: Mutex::new(Some(task)),
            backend: Default::default(),
        };
        client.register(StreamId::current(), OperationIr::Custom(description), operation)
    }

    fn start(device: &B::Device) {
        get_client::<B>(device).flush_queue();
    }

    fn drain(device: &B::Device, stream: StreamId) -> Result {
        let drained = stream.executes(|| get_client::<B>(device).try_sync(|| ()));
        drained.map_err(|error| Error::Burn(format!("{error:?}")))
    }

    fn identity(tensor: &FusionTensor<B::FusionRuntime>) -> u64 {
        tensor.id.value()
    }
}

struct TaskOperation<B> {
    inputs: Vec<TensorIr>,
    outputs: Vec<TensorId>,
    task: Mutex<Option<Task>>,
    backend: std::marker::PhantomData<B>,
}

impl<B> std::fmt::Debug for TaskOperation<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a task of cubestep")
    }
}

impl<B: FusionBackend<FloatTensorPrimitive = CubeTensor>> Operation<B::FusionRuntime>
    for TaskOperation<B>
{
    fn execute(&self, handles: &mut HandleContainer<B::Handle>) -> Result<(), ExecutionError> {
        let task = locked(&self.task)
            .take()
            .ok_or_else(|| ExecutionError::with_context("the task has run before"))?;
        let inputs = self.inputs.iter().map(|input| handles.get_float_tensor::<B>(input)).collect();
        for (output, buffer) in self.outputs.iter().zip(task(inputs)) {
            handles.register_float_tensor::<B>(output, buffer);
        }
        Ok(())
    }
}
