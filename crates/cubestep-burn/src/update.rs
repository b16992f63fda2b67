//! Makes Burn's buffers fit for an update in place: dense, on our stream, and the weights held by no one else.

use burn::backend::cubecl::dtype_to_elem_type;
use burn_cubecl::cubecl::std::tensor::into_contiguous;
use burn_cubecl::kernel::untile;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::stream::StreamId;
use cubestep::cubecl::future::block_on;
use cubestep::{Buffer, DType, Device, Optimizer};

use crate::error::{Error, Result};

/// cubestep's name for one of Burn's float types, if it takes that.
pub(crate) fn dtype_of(dtype: burn::tensor::DType) -> Option<DType> {
    match dtype {
        burn::tensor::DType::F32 => Some(DType::F32),
        burn::tensor::DType::F16 => Some(DType::F16),
        burn::tensor::DType::BF16 => Some(DType::Bf16),
        _ => None,
    }
}

/// A row-major copy of `tensor`, made on `device`'s stream.
pub(crate) fn copy(device: &Device, tensor: &CubeTensor) -> CubeTensor {
    let copy = into_contiguous(
        device.client(),
        tensor.clone().binding(),
        dtype_to_elem_type(tensor.dtype),
    );
    CubeTensor::new(
        tensor.client.clone(),
        copy.handle,
        *copy.metadata,
        tensor.device.clone(),
        tensor.dtype,
    )
}

/// Steps `optimizer`, whose part `parts[i]` has `weights[i]` and `grads[i]`.
///
/// A tensor that cannot be used as it lies is replaced by a row-major copy. So moments are always in
/// logical order, padding is never read, and weights that were copied once are fit from then on.
pub(crate) fn step(
    optimizer: &mut Optimizer,
    parts: &[usize],
    weights: &mut [CubeTensor],
    grads: &mut [CubeTensor],
) -> Result {
    let (device, ours) = (optimizer.device().clone(), optimizer.loss_scale().handle().0.stream);
    for tensor in weights.iter_mut().chain(&mut *grads).filter(|tensor| tensor.meta.is_tiled()) {
        *tensor = untile(tensor.clone());
    }
    // CubeCL orders a write in place only within its stream, so others are waited for, and wait for us.
    let mut others = vec![StreamId::current()];
    others.extend(weights.iter().chain(&*grads).map(|tensor| tensor.handle.stream));
    others.retain(|&stream| stream != ours);
    others.sort_by_key(|stream| stream.value);
    others.dedup();
    if let Some(CubeTensor { client, .. }) = weights.first() {
        for stream in &others {
            stream
                .executes(|| block_on(client.sync()))
                .map_err(|error| Error::Burn(error.to_string()))?;
        }
    }

    let fit = |tensor: &CubeTensor, shared: bool| {
        let unfit = shared || tensor.handle.stream != ours || !tensor.is_contiguous();
        (unfit && !tensor.meta.shape().contains(&0)).then(|| copy(&device, tensor))
    };
    let adopt = |tensor: &CubeTensor| -> Result<Buffer> {
        let dtype =
            dtype_of(tensor.dtype).ok_or_else(|| Error::Burn("a type has changed".into()))?;
        let empty = tensor.meta.shape().contains(&0);
        let handle = if empty { device.client().empty(4) } else { tensor.handle.clone() };
        Ok(Buffer::adopt(&device, handle, dtype, tensor.meta.shape(), tensor.meta.strides())?)
    };
    let copies: Vec<_> =
        weights.iter().map(|weights| fit(weights, !weights.handle.can_mut())).collect();
    let mut pairs = vec![None; optimizer.parts().len()];
    for (index, &part) in parts.iter().enumerate() {
        let (own, grad) =
            (copies[index].as_ref().unwrap_or(&weights[index]), fit(&grads[index], false));
        pairs[part] = Some((adopt(own)?, adopt(grad.as_ref().unwrap_or(&grads[index]))?));
    }
    optimizer
        .step_lent(pairs.iter().map(|pair| pair.as_ref().map(|(weights, grad)| (weights, grad))))?;
    // Not before: a copy may have failed, and then the model keeps what it had.
    for (weights, copy) in weights.iter_mut().zip(copies) {
        if let Some(copy) = copy {
            *weights = copy;
        }
    }
    if !others.is_empty() {
        optimizer.sync()?;
    }
    Ok(())
}
