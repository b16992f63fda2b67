//! Makes Burn's buffers fit for cubestep: dense, row-major and on its stream.

use burn::backend::cubecl::dtype_to_elem_type;
use burn_cubecl::cubecl::std::tensor;
use burn_cubecl::kernel::untile;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::stream::StreamId;
use cubestep::cubecl::server::Handle;
use cubestep::{Buffer, DType, Device};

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

fn is_empty(tensor: &CubeTensor) -> bool {
    tensor.meta.shape().contains(&0)
}

/// A row-major copy of `tensor`, made on `device`'s stream.
pub(crate) fn copy(device: &Device, tensor: &CubeTensor) -> CubeTensor {
    let bytes = tensor.meta.shape().num_elements() * tensor.dtype.size();
    copy_to(device, tensor, device.client().empty(bytes.max(4)))
}

fn copy_to(device: &Device, tensor: &CubeTensor, handle: Handle) -> CubeTensor {
    let tensor = untile(tensor.clone());
    let client = tensor.client.clone();
    let shape = tensor.meta.shape().clone();
    let copy =
        CubeTensor::new_contiguous(client, tensor.device.clone(), shape, handle, tensor.dtype);
    copy_into(device, tensor, &copy);
    copy
}

/// Row-major copies of `tensors` that share few allocations, since a launch costs the host for each that it binds.
pub(crate) fn packed_copies(device: &Device, tensors: &[CubeTensor]) -> Result<Vec<CubeTensor>> {
    const WORD: u64 = size_of::<f32>() as u64;
    let alignment = device.client().properties().memory.alignment.max(16);
    let bytes = |tensor: &CubeTensor| {
        ((tensor.meta.shape().num_elements() * tensor.dtype.size()) as u64).max(WORD)
    };
    let room = |tensor: &CubeTensor| bytes(tensor).next_multiple_of(alignment);
    let mut copies = Vec::new();
    let mut rest = tensors;
    while !rest.is_empty() {
        let mut size = 0;
        // An allocation has one type, since a launch binds it as one.
        let fits = |tensor: &&CubeTensor| {
            let fits = size == 0
                || (tensor.dtype == rest[0].dtype
                    && size + room(tensor) <= device.max_buffer_bytes().min(1 << 32));
            size += if fits { room(tensor) } else { 0 };
            fits
        };
        let own;
        (own, rest) = rest.split_at(rest.iter().take_while(fits).count());
        let allocation = Buffer::zeros(device, (size / WORD) as usize)?;
        let mut start = 0;
        for tensor in own {
            let whole = allocation.handle().0.clone();
            let after = whole.size() - start - bytes(tensor).next_multiple_of(WORD);
            copies.push(copy_to(device, tensor, whole.offset_start(start).offset_end(after)));
            start += room(tensor);
        }
    }
    Ok(copies)
}

/// Overwrites `target` with `source`, which has its shape and type, on `device`'s stream.
pub(crate) fn copy_into(device: &Device, source: CubeTensor, target: &CubeTensor) {
    if !is_empty(target) {
        let source = untile(source).binding();
        let dtype = dtype_to_elem_type(target.dtype);
        tensor::copy_into(device.client(), source, target.clone().binding(), dtype);
    }
}

/// A copy of `tensor`, unless cubestep can use the tensor as it lies. So moments are always in logical order,
/// and padding is never read.
pub(crate) fn fit(device: &Device, stream: StreamId, tensor: &CubeTensor) -> Option<CubeTensor> {
    let is_fit =
        tensor.handle.stream == stream && !tensor.meta.is_tiled() && tensor.is_contiguous();
    (!is_fit || is_empty(tensor)).then(|| copy(device, tensor))
}

pub(crate) fn adopt(device: &Device, tensor: &CubeTensor) -> Result<Buffer> {
    let dtype = dtype_of(tensor.dtype).ok_or_else(|| Error::Burn("a type has changed".into()))?;
    Ok(Buffer::adopt(
        device,
        tensor.handle.clone(),
        dtype,
        tensor.meta.shape(),
        tensor.meta.strides(),
    )?)
}

/// The present stream and those of `tensors`, apart from `ours`.
pub(crate) fn other_streams<'a>(
    ours: StreamId,
    tensors: impl Iterator<Item = &'a CubeTensor>,
) -> Vec<StreamId> {
    let streams = tensors.map(|tensor| tensor.handle.stream).chain([StreamId::current()]);
    let mut others: Vec<_> = streams.filter(|&stream| stream != ours).collect();
    others.sort_by_key(|stream| stream.value);
    others.dedup();
    others
}
