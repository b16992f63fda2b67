//! The device memory that arrays on the host pass through. [`crate::plan::stretch`] says how.

#[cfg(feature = "nvidia")]
mod streams;

use super::buffer::Buffer;
use super::client::browser::block;
use super::device::Device;
use super::launch::{Link, Page};
use crate::check;
use crate::dtype::DType;
use crate::error::Checked;
use crate::plan::stretch::{TURNS, WindowSize};

pub(crate) struct Window {
    /// The first field, so that its copies end while the buffers are still held.
    pub link: Box<dyn Link>,
    pub size: WindowSize,
    /// Those of the first turn, then those of the second, and so on.
    pub buffers: Vec<Buffer>,
}

impl Window {
    pub fn new(device: &Device, size: WindowSize) -> Checked<Self> {
        device.check_room(size.bytes())?;
        let buffer = |_| Buffer::zeroed(device, DType::U32, size.buffer_bytes / 4);
        let buffers = (0..TURNS * size.arrays).map(buffer).collect::<Checked<Vec<_>>>()?;
        #[cfg(feature = "nvidia")]
        if let Some(link) = streams::CopyStreams::new(device, &buffers)? {
            return Ok(Self { link: Box::new(link), size, buffers });
        }
        Ok(Self { link: Box::new(Waiting), size, buffers })
    }

    pub fn buffer(&self, turn: usize, array: usize) -> &Buffer {
        &self.buffers[turn * self.size.arrays + array]
    }
}

/// The link of any device: the host writes each page, and waits to read it back.
struct Waiting;

impl Waiting {
    fn at_home(page: &Page, task: impl FnOnce(&mut [u8]) -> Checked) -> Checked {
        let memory = check::present("the host's memory", page.home.allocation().host())?;
        // SAFETY: a device that pins memory has another link.
        unsafe {
            memory.with_bytes(|all| task(&mut all[4 * page.words.start..4 * page.words.end]))
        }?
    }
}

impl Link for Waiting {
    fn carry(&self, _: usize, pages: &[Page], launch: &(dyn Fn() -> Checked + Sync)) -> Checked {
        for page in pages {
            Self::at_home(page, |bytes| page.place.write_bytes((&*bytes).into()))?;
        }
        launch()?;
        for page in pages.iter().filter(|page| page.is_written) {
            Self::at_home(page, |bytes| block(page.place.read_bytes(bytes))?)?;
        }
        Ok(())
    }

    fn finish(&self) -> Checked {
        Ok(())
    }
}
