//! CUDA's link: one stream copies pages up, and another copies them down, while the device's own stream works.
//!
//! CubeCL keeps its stream private, so no event can order the three. Instead each stream counts the stretches that it
//! has done, in device memory, and waits for the count of another. Every wait is queued after the work that ends it.
//! So nothing hangs even where the driver puts the streams in one queue.

use std::ops::Range;
use std::ptr;
use std::sync::Mutex;

use cubecl::prelude::AddressType;
use cubecl::server::BufferBinding;
use cubestep_kernels::ops::signal::{raise, wait_for};
use cudarc::driver::result::stream::{self, StreamKind};
use cudarc::driver::result::{free_sync, malloc_sync};
use cudarc::driver::sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ;
use cudarc::driver::sys::{self, CUstream};
use rustc_hash::FxHashMap;

use crate::check;
use crate::dtype::DType;
use crate::error::{Checked, ErrorKind};
use crate::plan::limits::Work;
use crate::plan::span::overlap;
use crate::plan::stretch::TURNS;
use crate::runtime::buffer::Buffer;
use crate::runtime::capture::locked;
use crate::runtime::client::address;
use crate::runtime::client::browser::block;
use crate::runtime::device::Device;
use crate::runtime::host::pinned::{Context, failure};
use crate::runtime::launch::{self, Binding, Launch, Link, Page};

/// The stretches whose pages have come up, been worked on, and gone down. The value is the counter's index.
#[derive(Clone, Copy)]
enum Counter {
    Up = 0,
    Worked = 1,
    Down = 2,
}

const COUNTERS: usize = 3;

/// A stream of ours.
struct Stream(Context, usize);

impl Stream {
    fn new(context: Context) -> Checked<Self> {
        let handle = context.enter(|| stream::create(StreamKind::NonBlocking)).map_err(failure)?;
        Ok(Self(context, handle.expose_provenance()))
    }

    fn handle(&self) -> CUstream {
        ptr::with_exposed_provenance_mut(self.1)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: nothing else has the handle. The calls fail only with the context, which ends all copies too.
        let _ended = self.0.enter(|| unsafe {
            stream::synchronize(self.handle()).and(stream::destroy(self.handle()))
        });
    }
}

/// Device memory that is in no pool. A stream cannot wait on the memory of CUDA's own pools, which a foreign device
/// allocates from.
struct Unpooled(Context, u64);

impl Unpooled {
    fn new(context: Context, bytes: usize) -> Checked<Self> {
        // SAFETY: any bits are a valid counter.
        Ok(Self(context, context.enter(|| unsafe { malloc_sync(bytes) }).map_err(failure)?))
    }
}

impl Drop for Unpooled {
    fn drop(&mut self) {
        // SAFETY: the owner has waited for all work on the memory. Freeing fails only with the context.
        let _freed = self.0.enter(|| unsafe { free_sync(self.1) });
    }
}

/// One page's bytes on either side of the bus.
struct Transfer {
    host: Range<usize>,
    device: u64,
    is_written: bool,
}

/// The latest stretch in a turn of the window.
#[derive(Default)]
struct Turn {
    number: u64,
    transfers: Vec<Transfer>,
}

#[derive(Default)]
struct History {
    /// The number of the latest stretch. They count from 1.
    latest: u64,
    /// Whether a stretch has failed halfway, after which the counters no longer order anything.
    is_broken: bool,
    turns: [Turn; TURNS],
    /// Each array that has been copied, which must outlast the copies.
    homes: FxHashMap<usize, Buffer>,
}

impl History {
    /// The last stretch that must have gone down before `transfers` may come up into `turn`.
    fn last_in_the_way(&self, turn: usize, transfers: &[Transfer]) -> u64 {
        let is_needed = |earlier: &Transfer| {
            earlier.is_written
                && transfers.iter().any(|own| !overlap(&own.host, &earlier.host).is_empty())
        };
        let writers = self.turns.iter().filter(|other| other.transfers.iter().any(is_needed));
        writers.map(|other| other.number).fold(self.turns[turn].number, u64::max)
    }
}

pub(super) struct CopyStreams {
    /// The first fields, so that the copies end before any memory is freed.
    up: Stream,
    down: Stream,
    counters: Buffer,
    /// The address of the counters and of each of the window's allocations, by id, and what keeps it in its place.
    addresses: FxHashMap<usize, (u64, Mutex<BufferBinding>)>,
    history: Mutex<History>,
    /// The memory of `counters` on a foreign device.
    unpooled: Option<Unpooled>,
}

impl Drop for CopyStreams {
    fn drop(&mut self) {
        if self.unpooled.is_some() {
            // A launch that reads the counters may still be queued. An error means that it never runs.
            let _ended = block(self.counters.device().wait_for([&self.counters]).wait());
        }
    }
}

impl CopyStreams {
    /// The link to the window `buffers`, if `device` pins memory.
    pub fn new(device: &Device, buffers: &[Buffer]) -> Checked<Option<Self>> {
        let Some(context) = Context::of(device)? else { return Ok(None) };
        let bytes = size_of::<[u32; COUNTERS]>();
        let unpooled = device.is_foreign().then(|| Unpooled::new(context, bytes)).transpose()?;
        let counters = match &unpooled {
            // SAFETY: the memory has this size, and is freed only after all work on the counters.
            Some(Unpooled(_, address)) => unsafe {
                Buffer::of_callers_memory(device, *address, 0..bytes as u64, DType::U32)?
            },
            None => Buffer::zeroed(device, DType::U32, COUNTERS)?,
        };
        counters.copy_from(&[0u32; COUNTERS])?;
        // The other streams must find the memory allocated and zeroed.
        block(device.wait_for(buffers.iter().chain([&counters])).wait())??;
        let mut addresses = FxHashMap::default();
        for buffer in buffers.iter().chain([&counters]) {
            let handle = buffer.allocation().handle();
            let binding = Mutex::new(handle.clone().binding());
            let ask = || address::ask(device.client(), handle);
            let address = buffer.foreign_address().map_or_else(ask, Ok)?;
            addresses.insert(buffer.allocation().id(), (address, binding));
        }
        let up = Stream::new(context)?;
        let down = Stream::new(context)?;
        Ok(Some(Self { up, down, counters, addresses, history: Mutex::default(), unpooled }))
    }

    fn address_of(&self, buffer: &Buffer) -> Checked<u64> {
        let found = self.addresses.get(&buffer.allocation().id());
        Ok(check::present("a buffer of the window", found)?.0 + buffer.bytes().start as u64)
    }

    fn transfer_of(&self, page: &Page) -> Checked<Transfer> {
        let home = page.home.allocation().host().and_then(|memory| memory.pinned_address());
        let home = check::present("pinned memory", home)?;
        Ok(Transfer {
            host: home + 4 * page.words.start..home + 4 * page.words.end,
            device: self.address_of(&page.place)?,
            is_written: page.is_written,
        })
    }

    /// Queues the copies of stretch `number` that `done` counts, for when `awaited` has reached its number.
    fn copy(
        &self,
        done: Counter,
        number: u64,
        awaited: (Counter, u64),
        transfers: &[Transfer],
    ) -> Checked {
        let counters = self.address_of(&self.counters)?;
        let counter = |counter: Counter| counters + 4 * counter as u64;
        let is_up = matches!(done, Counter::Up);
        let stream = if is_up { self.up.handle() } else { self.down.handle() };
        // SAFETY: each transfer lies within a pinned array and a buffer of the window, both of which are kept until the
        // streams have ended. The counters keep any other use of those bytes apart.
        let queued = self.up.0.enter(|| unsafe {
            let at_least = CU_STREAM_WAIT_VALUE_GEQ as u32;
            sys::cuStreamWaitValue32_v2(stream, counter(awaited.0), awaited.1 as u32, at_least)
                .result()?;
            for Transfer { host, device, is_written } in transfers {
                let pointer = ptr::with_exposed_provenance_mut(host.start);
                if is_up {
                    sys::cuMemcpyHtoDAsync_v2(*device, pointer, host.len(), stream).result()?;
                } else if *is_written {
                    sys::cuMemcpyDtoHAsync_v2(pointer, *device, host.len(), stream).result()?;
                }
            }
            sys::cuStreamWriteValue32_v2(stream, counter(done), number as u32, 0).result()
        });
        queued.map_err(failure)
    }

    /// Makes the device's own stream set `Worked` to `number`, or wait until another counter has reached `number`.
    fn meet(&self, counter: Counter, number: u64) -> Checked {
        let device = self.counters.device();
        let limits = device.limits();
        let shape = limits.shape(limits.vectors(false), Work::Scalar, 1, 0, AddressType::U32);
        let is_own = matches!(counter, Counter::Worked);
        let bindings = [Binding::updates([&self.counters])];
        // SAFETY: either kernel touches only one of the counters.
        let launch = unsafe {
            Launch::new(shape, bindings, is_own, |call, [counters], is_own| {
                let kernel =
                    if is_own { raise::launch_unchecked } else { wait_for::launch_unchecked };
                let count = call.jobs(1);
                let index = counter as usize;
                kernel(
                    call.client,
                    call.cubes,
                    call.units,
                    counters.slice(),
                    index,
                    number as u32,
                    count,
                );
            })
        };
        launch::run(device, &[launch])?;
        // No copy may be queued to wait for a launch that has failed.
        Ok(device.client().check([self.counters.handle().0])?)
    }
}

impl Link for CopyStreams {
    fn carry(&self, turn: usize, pages: &[Page], launch: &(dyn Fn() -> Checked + Sync)) -> Checked {
        self.counters.device().exclusive(|_| {
            let mut history = locked(&self.history);
            for page in pages {
                history
                    .homes
                    .entry(page.home.allocation().id())
                    .or_insert_with(|| page.home.clone());
            }
            let transfers = pages.iter().map(|page| self.transfer_of(page));
            let transfers = transfers.collect::<Checked<Vec<_>>>()?;
            let number = history.latest + 1;
            if history.is_broken {
                let reason = "a step on state on the host has failed halfway: make a new optimizer";
                return Err(ErrorKind::Device { reason: reason.into() });
            }
            history.is_broken = true;
            let in_the_way = history.last_in_the_way(turn, &transfers);
            self.copy(Counter::Up, number, (Counter::Down, in_the_way), &transfers)?;
            self.meet(Counter::Up, number)?;
            launch()?;
            self.meet(Counter::Worked, number)?;
            self.copy(Counter::Down, number, (Counter::Worked, number), &transfers)?;
            history.is_broken = false;
            history.latest = number;
            history.turns[turn] = Turn { number, transfers };
            Ok(())
        })
    }

    fn finish(&self) -> Checked {
        let latest = locked(&self.history).latest;
        self.meet(Counter::Down, latest)
    }
}
