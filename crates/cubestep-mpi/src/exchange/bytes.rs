//! A buffer's numbers as bytes on the host, in their own type.

use cubestep::half::{bf16, f16};
use cubestep::{Buffer, DType, Element};

use crate::error::Result;

pub(crate) fn append(bytes: &mut Vec<u8>, buffer: &Buffer) -> Result {
    fn typed<T: Element>(bytes: &mut Vec<u8>, buffer: &Buffer) -> Result {
        bytes.extend_from_slice(bytemuck::cast_slice(&buffer.read::<T>()?));
        Ok(())
    }
    match buffer.dtype() {
        DType::F16 => typed::<f16>(bytes, buffer),
        DType::Bf16 => typed::<bf16>(bytes, buffer),
        _ => typed::<f32>(bytes, buffer),
    }
}

pub(crate) fn write(buffer: &Buffer, bytes: &[u8]) -> Result {
    Ok(match buffer.dtype() {
        DType::F16 => buffer.write::<f16>(&bytemuck::pod_collect_to_vec(bytes)),
        DType::Bf16 => buffer.write::<bf16>(&bytemuck::pod_collect_to_vec(bytes)),
        _ => buffer.write::<f32>(&bytemuck::pod_collect_to_vec(bytes)),
    }?)
}
