//! Strided views of buffers.

use cubecl::server::Handle;

use super::buffer::Buffer;
use super::device::Device;
use crate::check;
use crate::dtype::DType;
use crate::error::{Checked, ErrorKind, Result, named};

/// The most axes of a view.
const MAX_AXES: usize = 8;

/// Elements of a [`Buffer`] with a shape and strides: a transposed matrix, say, or one with padded rows. A whole
/// buffer converts to a view.
#[derive(Clone, Debug)]
pub struct View {
    /// The memory from the view's first element to its last.
    buffer: Buffer,
    len: usize,
    /// The extent and the stride of each axis, innermost first. A dense view has none.
    axes: Vec<(usize, usize)>,
}

fn refusal(shape: &[usize], strides: &[usize], problem: impl Into<String>) -> ErrorKind {
    ErrorKind::Layout { shape: shape.to_vec(), strides: strides.to_vec(), problem: problem.into() }
}

impl View {
    /// The elements of `buffer` at `index[0] * strides[0] + index[1] * strides[1] + ...`, for each index
    /// within `shape`. All must lie in the buffer. There can be up to 8 axes.
    pub fn new(buffer: &Buffer, shape: &[usize], strides: &[usize]) -> Result<Self> {
        named("view", || Self::within(buffer, shape, strides))
    }

    pub(crate) fn within(buffer: &Buffer, shape: &[usize], strides: &[usize]) -> Checked<Self> {
        if shape.len() != strides.len() {
            return Err(refusal(shape, strides, "has not one stride for each axis"));
        }
        if shape.contains(&0) {
            return Ok(Self::from(&buffer.view(0..0)));
        }
        let mut len = 1usize;
        let mut reach = 1usize;
        let mut axes = Vec::<(usize, usize)>::new();
        for (&extent, &stride) in shape.iter().zip(strides).rev().filter(|(extent, _)| **extent > 1)
        {
            len = len.checked_mul(extent).ok_or_else(|| refusal(shape, strides, "is too large"))?;
            reach = reach.saturating_add((extent - 1).saturating_mul(stride));
            // An axis merges with the axis inside it if there is no gap between their elements.
            match axes.last_mut() {
                Some(inner) if inner.0.checked_mul(inner.1) == Some(stride) => inner.0 *= extent,
                _ => axes.push((extent, stride)),
            }
        }
        if reach > buffer.len() {
            return Err(refusal(
                shape,
                strides,
                format!("needs {reach} elements, and its buffer has {}", buffer.len()),
            ));
        }
        check::at_most("the number of axes", axes.len() as u64, MAX_AXES as u64)?;
        if axes == [(len, 1)] {
            axes.clear();
        }
        Ok(Self { buffer: buffer.view(0..reach), len, axes })
    }

    /// The view as a plain buffer, if it is row-major and has no gaps.
    pub(crate) fn dense(buffer: &Buffer, shape: &[usize], strides: &[usize]) -> Checked<Buffer> {
        let view = Self::within(buffer, shape, strides)?;
        view.axes
            .is_empty()
            .then_some(view.buffer)
            .ok_or_else(|| refusal(shape, strides, "has gaps or is not row-major"))
    }

    pub(crate) fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn axes(&self) -> &[(usize, usize)] {
        &self.axes
    }

    /// Whether two indices might lead to the same element. They cannot if each stride steps over all the axes with
    /// smaller strides.
    pub(crate) fn may_repeat(&self) -> bool {
        let mut axes = self.axes.clone();
        axes.sort_by_key(|&(_, stride)| stride);
        let reach = |reach, &(extent, stride): &(usize, usize)| {
            (stride >= reach).then(|| reach + (extent - 1) * stride)
        };
        axes.iter().try_fold(1, reach).is_none()
    }
}

impl Buffer {
    /// Takes a tensor of the caller's, without a copy. `strides` are in elements.
    ///
    /// The tensor must be dense and row-major, since padding would reach norms and moments. To adopt a transposed
    /// tensor, list its axes in the order of memory. The handle must have been made on the device's stream: CubeCL
    /// does not order writes in place across streams.
    pub fn adopt(
        device: &Device,
        handle: Handle,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        named("adopt", || {
            let buffer = Self::of_handle(device, handle, dtype)?;
            // A framework adopts each gradient at each step, so the plain case allocates nothing more.
            let mut axes = shape.iter().zip(strides).rev();
            let len = axes.try_fold(1, |len, (&extent, &stride)| {
                (stride == len).then(|| extent.checked_mul(len))?
            });
            match len.filter(|&len| shape.len() == strides.len() && len <= buffer.len()) {
                Some(len) => Ok(buffer.truncated(len)),
                None => View::dense(&buffer, shape, strides),
            }
        })
    }
}

impl From<&Buffer> for View {
    fn from(buffer: &Buffer) -> Self {
        Self { buffer: buffer.clone(), len: buffer.len(), axes: Vec::new() }
    }
}
