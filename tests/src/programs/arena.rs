//! The caller's arrays, laid out in shared buffers with fences between them.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Result, bail};
use cubestep::{Buffer, DType, Device};

use super::check;
use super::model::exactly;
use super::program::Offset;
use crate::halves::rounded;

/// The fences after a buffer's last array, which are more than the widest vector holds.
const TAIL: usize = 33;

/// An array that is to be laid out.
pub struct Item<'a> {
    pub values: &'a [f32],
    pub dtype: DType,
    pub offset: Offset,
    /// Arrays of one pool and one type share a buffer, for as long as it has room.
    pub pool: usize,
}

/// What the host has put in one buffer.
struct Image {
    dtype: DType,
    values: Vec<f32>,
    fences: Vec<usize>,
}

impl Image {
    /// Adds fences up to `len`. Each is finite, is exact in every type, and differs from its neighbours,
    /// so a kernel that updates or moves one changes its bits.
    fn fence(&mut self, len: usize) {
        for index in self.values.len()..len {
            let count = self.fences.len();
            self.values.push(((128 + count % 128) << (count / 128 % 8)) as f32);
            self.fences.push(index);
        }
    }
}

/// Arrays on the device.
pub struct Arena {
    images: Vec<Image>,
    buffers: Vec<Buffer>,
    /// Each array's buffer, and its elements there.
    places: Vec<(usize, Range<usize>)>,
}

impl Arena {
    pub fn new<'a>(device: &Device, items: impl IntoIterator<Item = Item<'a>>) -> Result<Self> {
        let capacity = (device.max_buffer_bytes() / 4) as usize;
        let mut images = Vec::<Image>::new();
        let mut places = Vec::new();
        let mut open = HashMap::new();
        for Item { values, dtype, offset, pool } in items {
            let start = |end: usize| offset.map_or(end, |offset| end.next_multiple_of(16) + offset);
            let fits =
                |&index: &usize| start(images[index].values.len()) + values.len() <= capacity;
            let index = open.get(&(pool, dtype)).copied().filter(fits).unwrap_or(images.len());
            if index == images.len() {
                images.push(Image { dtype, values: Vec::new(), fences: Vec::new() });
                open.insert((pool, dtype), index);
            }
            let image = &mut images[index];
            let start = start(image.values.len()).min(capacity - values.len());
            image.fence(start);
            image.values.extend(rounded(dtype, values));
            places.push((index, start..image.values.len()));
        }
        let mut buffers = Vec::new();
        for image in &mut images {
            image.fence(capacity.min(image.values.len() + TAIL));
            buffers.push(Buffer::from_f32(device, image.dtype, &image.values)?);
        }
        Ok(Self { images, buffers, places })
    }

    /// The view of array number `item`. On a foreign device it comes from a raw pointer, so keep the arena while it is used.
    pub fn view(&self, item: usize) -> Result<Buffer> {
        let (buffer, range) = self.places[item].clone();
        // SAFETY: a program keeps each arena until its last use of the arena's views.
        unsafe { crate::foreign::by_pointer(self.buffers[buffer].slice(range)?) }
    }

    /// Replaces an array with `values`, which its type holds exactly.
    pub fn write(&mut self, item: usize, values: &[f32]) -> Result<()> {
        let (buffer, range) = self.places[item].clone();
        self.images[buffer].values[range].copy_from_slice(values);
        Ok(self.view(item)?.write_f32(values)?)
    }

    /// Each array, if all the fences stand.
    pub fn read(&self) -> Result<Vec<Vec<f32>>> {
        let wholes = self.buffers.iter().map(Buffer::read_f32).collect::<Result<Vec<_>, _>>()?;
        for (got, Image { values, fences, .. }) in wholes.iter().zip(&self.images) {
            if let Some(&i) = fences.iter().find(|&&i| got[i] != values[i]) {
                bail!("the fence at {i} is {:e}, not {:e}", got[i], values[i]);
            }
        }
        Ok(self
            .places
            .iter()
            .map(|(buffer, range)| wholes[*buffer][range.clone()].to_vec())
            .collect())
    }

    /// Nothing but the host has written to these buffers.
    pub fn check_untouched(&self) -> Result<()> {
        self.buffers.iter().zip(&self.images).try_for_each(|(buffer, image)| {
            check::array("the buffer of gradients", &buffer.read_f32()?, &exactly(&image.values))
        })
    }
}
