//! From Burn's tensors to the primitives of its CubeCL backend, and back.
//!
//! Burn has that conversion only in a build with a CubeCL runtime, and no feature of this crate can tell whether
//! there is one. So each call goes to an inherent function where the conversion exists, and else to a trait's.

use std::marker::PhantomData;

use burn::backend::{
    Backend, BackendTensor, DispatchKindConversion, DispatchTensor, TensorMetadata,
};
use burn_cubecl::Cube;

use super::Primitive;

struct Conversion<B>(PhantomData<B>);

#[allow(dead_code, reason = "a build has either this or the trait")]
impl<B: Backend> Conversion<B>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    fn unwrap(tensor: DispatchTensor) -> Option<BackendTensor<B>> {
        DispatchTensor::try_into_backend(tensor).ok()
    }

    fn wrap(tensor: BackendTensor<B>) -> DispatchTensor {
        DispatchTensor::from_backend(tensor)
    }
}

#[allow(dead_code, reason = "a build has either this or the inherent functions")]
trait NoRuntime {
    fn unwrap(_: DispatchTensor) -> Option<BackendTensor<Cube>> {
        None
    }

    fn wrap(_: BackendTensor<Cube>) -> DispatchTensor {
        unreachable!("with no runtime there is no primitive")
    }
}

impl NoRuntime for Conversion<Cube> {}

/// The primitive of a tensor that has autodiff off, unless it is quantized or on another backend.
pub(crate) fn primitive_of(tensor: DispatchTensor) -> Option<Primitive> {
    match Conversion::<Cube>::unwrap(tensor)? {
        BackendTensor::Float(tensor) | BackendTensor::Int(tensor) | BackendTensor::Bool(tensor) => {
            Some(tensor)
        }
        _ => None,
    }
}

pub(crate) fn tensor_of(primitive: Primitive) -> DispatchTensor {
    Conversion::<Cube>::wrap(match primitive.dtype() {
        dtype if dtype.is_float() => BackendTensor::Float(primitive),
        dtype if dtype.is_bool() => BackendTensor::Bool(primitive),
        _ => BackendTensor::Int(primitive),
    })
}
