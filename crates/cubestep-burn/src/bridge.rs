//! From Burn's tensors to their buffers, and back, with fusion on or off.

use std::sync::{Arc, Mutex, PoisonError};

use burn::backend::{Backend, BackendTypes, DType, ExecutionError, Shape};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{Cube, CubeBackend, CubeDevice};
use burn_fusion::stream::{Operation, StreamId};
use burn_fusion::{Fusion, FusionBackend, FusionTensor, get_client};
use burn_ir::{CustomOpIr, HandleContainer, OperationIr, TensorIr};

use crate::error::{Error, Result};

/// A float tensor of the CubeCL backend, as this build of Burn has it.
pub(crate) type Primitive = <Cube as BackendTypes>::FloatTensorPrimitive;

/// Burn's own features decide which of the two implementations `Cube` is.
pub(crate) trait Bridge: Backend {
    /// The buffers of `tensors`, with all the work that makes them queued on the device.
    fn resolve(
        device: &Self::Device,
        tensors: Vec<Self::FloatTensorPrimitive>,
    ) -> Result<Vec<CubeTensor>>;

    /// Tensors of these shapes and types on `buffers`. With no buffers, they are tensors that have failed.
    fn wrap(
        device: &Self::Device,
        shapes: Vec<(Shape, DType)>,
        buffers: Vec<CubeTensor>,
    ) -> Vec<Self::FloatTensorPrimitive>;
}

impl Bridge for CubeBackend {
    fn resolve(_: &CubeDevice, tensors: Vec<CubeTensor>) -> Result<Vec<CubeTensor>> {
        Ok(tensors)
    }

    fn wrap(_: &CubeDevice, _: Vec<(Shape, DType)>, buffers: Vec<CubeTensor>) -> Vec<CubeTensor> {
        buffers
    }
}

/// One operation for all tensors, since each costs the fusion thread far more than a tensor does.
impl<B> Bridge for Fusion<B>
where
    B: FusionBackend<FloatTensorPrimitive = CubeTensor>,
{
    fn resolve(
        device: &B::Device,
        tensors: Vec<FusionTensor<B::FusionRuntime>>,
    ) -> Result<Vec<CubeTensor>> {
        let (client, buffers) = (get_client::<B>(device), Arc::default());
        let inputs: Vec<_> = tensors.into_iter().map(FusionTensor::into_ir).collect();
        let (count, description) = (inputs.len(), CustomOpIr::new("cubestep_take", &inputs, &[]));
        let take = Transfer::<B> {
            inputs,
            outputs: Vec::new(),
            buffers: Arc::clone(&buffers),
            backend: Default::default(),
        };
        client.register(StreamId::current(), OperationIr::Custom(description), take);
        // This waits for the fusion thread, not for the device.
        client.try_sync(|| ()).map_err(|error| Error::Burn(format!("{error:?}")))?;
        let buffers = emptied(&buffers);
        if buffers.len() == count {
            Ok(buffers)
        } else {
            Err(Error::Burn("an operation that the step needs has failed".into()))
        }
    }

    fn wrap(
        device: &B::Device,
        shapes: Vec<(Shape, DType)>,
        buffers: Vec<CubeTensor>,
    ) -> Vec<FusionTensor<B::FusionRuntime>> {
        let client = get_client::<B>(device);
        let outputs: Vec<_> = shapes
            .into_iter()
            .map(|(shape, dtype)| TensorIr::uninit(client.create_empty_handle(), shape, dtype))
            .collect();
        let description = CustomOpIr::new("cubestep_give", &[], &outputs);
        let give = Transfer::<B> {
            inputs: Vec::new(),
            outputs,
            buffers: Arc::new(Mutex::new(buffers)),
            backend: Default::default(),
        };
        client.register(StreamId::current(), OperationIr::Custom(description), give)
    }
}

fn emptied(buffers: &Mutex<Vec<CubeTensor>>) -> Vec<CubeTensor> {
    std::mem::take(&mut buffers.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Makes `buffers` the `outputs`, and then leaves those of the `inputs` in their place.
#[derive(Debug)]
struct Transfer<B> {
    inputs: Vec<TensorIr>,
    outputs: Vec<TensorIr>,
    buffers: Arc<Mutex<Vec<CubeTensor>>>,
    backend: std::marker::PhantomData<B>,
}

impl<B: FusionBackend<FloatTensorPrimitive = CubeTensor>> Operation<B::FusionRuntime>
    for Transfer<B>
{
    fn execute(&self, handles: &mut HandleContainer<B::Handle>) -> Result<(), ExecutionError> {
        let given = emptied(&self.buffers);
        if given.len() != self.outputs.len() {
            return Err(ExecutionError::with_context(
                "the weights had failed before the optimizer's step",
            ));
        }
        for (output, buffer) in self.outputs.iter().zip(given) {
            handles.register_float_tensor::<B>(&output.id, buffer);
        }
        let taken = self.inputs.iter().map(|input| handles.get_float_tensor::<B>(input)).collect();
        *self.buffers.lock().unwrap_or_else(PoisonError::into_inner) = taken;
        Ok(())
    }
}
