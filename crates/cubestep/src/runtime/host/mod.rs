//! The host's memory, for state that the device has no room for.

#[cfg(feature = "nvidia")]
pub(super) mod pinned;

use std::sync::{Mutex, OnceLock};

use super::capture::locked;
use super::client::browser::IN_BROWSER;
use super::device::Device;
use crate::error::{Checked, ErrorKind};

/// Refuses `bytes` that the host has no room for. The system would grant them, and end the process later.
pub(crate) fn check_host_room(bytes: u64) -> Checked {
    if bytes == 0 {
        return Ok(());
    }
    if IN_BROWSER {
        let feature = "a way to wait within a step, which state on the host needs".into();
        return Err(ErrorKind::Unsupported { feature });
    }
    match available_bytes().filter(|&available| available < bytes) {
        Some(available) => {
            let reason = format!("only {available} bytes are available");
            Err(ErrorKind::OutOfHostMemory { bytes, reason })
        }
        None => Ok(()),
    }
}

#[cfg(not(target_family = "wasm"))]
fn available_bytes() -> Option<u64> {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    // A container's "free" memory leaves out the cache of files, which the system gives up when asked.
    let in_container = system.cgroup_limits().map(|own| own.total_memory.saturating_sub(own.rss));
    let available = Some(system.available_memory()).filter(|&bytes| bytes > 0)?;
    Some(available.min(in_container.unwrap_or(available)))
}

#[cfg(target_family = "wasm")]
fn available_bytes() -> Option<u64> {
    None
}

/// Words of the host's memory, which start as zeros.
pub(super) struct HostMemory {
    block: Mutex<Block>,
    /// Why a step stopped halfway through these words.
    failure: OnceLock<String>,
}

enum Block {
    Heap(Box<[u32]>),
    #[cfg(feature = "nvidia")]
    Pinned(pinned::Block),
}

impl Block {
    #[allow(unused_variables, reason = "only CUDA pins memory")]
    fn new(device: &Device, words: usize) -> Result<Self, String> {
        #[cfg(feature = "nvidia")]
        if let Some(context) = pinned::Context::of(device).map_err(|error| error.to_string())? {
            let block = pinned::Block::new(context, words);
            return block.map(Self::Pinned).map_err(|error| error.to_string());
        }
        let mut block = bytemuck::try_zeroed_slice_box::<u32>(words)
            .map_err(|()| "the allocator has refused them")?;
        // The system counts a page as used only once it is written, and the next check of room must see these.
        for page in block.chunks_mut(1024) {
            page[0] = std::hint::black_box(0);
        }
        Ok(Self::Heap(block))
    }
}

impl HostMemory {
    pub fn new(device: &Device, bytes: usize) -> Checked<Self> {
        let block = Block::new(device, bytes.div_ceil(4))
            .map_err(|reason| ErrorKind::OutOfHostMemory { bytes: bytes as u64, reason })?;
        Ok(Self { block: Mutex::new(block), failure: OnceLock::new() })
    }

    pub fn check(&self) -> Checked {
        self.failure.get().map_or(Ok(()), |failure| {
            let reason = format!("a step stopped halfway through the state on the host: {failure}");
            Err(ErrorKind::Device { reason })
        })
    }

    /// Makes every later use an error.
    pub fn spoil(&self, error: &ErrorKind) {
        self.failure.get_or_init(|| error.to_string());
    }

    /// The address of the first word, if the device's own copies can reach the words.
    pub fn pinned_address(&self) -> Option<usize> {
        match &*locked(&self.block) {
            Block::Heap(_) => None,
            #[cfg(feature = "nvidia")]
            Block::Pinned(block) => Some(block.address()),
        }
    }

    /// # Safety
    ///
    /// If the words are pinned, no copy of the device's may be under way on them.
    pub unsafe fn with_bytes<T>(&self, task: impl FnOnce(&mut [u8]) -> T) -> Checked<T> {
        self.check()?;
        Ok(task(bytemuck::cast_slice_mut(match &mut *locked(&self.block) {
            Block::Heap(words) => words,
            #[cfg(feature = "nvidia")]
            // SAFETY: the caller makes the same promise.
            Block::Pinned(block) => unsafe { block.words() },
        })))
    }
}
