//! The one way in which kernels reach a device.
//!
//! CubeCL marks every buffer that a failed launch would have written as unreadable, and for an update in place
//! those buffers are the model. So each variant of a kernel is first *rehearsed* on scratch memory, and every
//! argument of every launch in an operation is checked before the first is queued.

mod addresses;
mod binding;
mod paging;

use std::any::type_name;
use std::hash::{Hash, Hasher};

pub(crate) use addresses::AddressList;
use binding::Repeats;
pub(crate) use binding::{Access, Allocations, Argument, Binding};
use cubecl::client::Graph;
use cubecl::prelude::*;
use cubecl::server::{BufferBinding, Handle};
use cubestep_kernels::ops::fill::mention;
use cubestep_kernels::tile::memory::OriginLaunch;
use cubestep_kernels::tile::walk::{SpanLaunch, Team};
pub(crate) use paging::{Link, Page, Paging};
use rustc_hash::{FxBuildHasher, FxHashSet, FxHasher};

use super::buffer::Buffer;
use super::capture::{Gate, Holding};
use super::client::browser::{IN_BROWSER, copy_of};
use super::device::{Device, LaunchCache};
use super::host::HostMemory;
use crate::error::{Checked, ErrorKind};
use crate::plan::limits::{LaunchShape, MAX_BINDINGS, Work};
use crate::plan::span::Span;

/// What one slot is bound to.
#[derive(Clone, Copy)]
enum Slot<'a> {
    Buffer(&'a Buffer, Access),
    /// The same allocation as the bound slot of this number.
    Alias(usize),
    Padding(Access),
}

/// A launch's shape, as its closure hands it to the kernel.
pub(crate) struct Call<'a> {
    pub client: &'a Client,
    pub cubes: CubeCount,
    pub units: CubeDim,
    pub address: AddressType,
    pub lanes: usize,
    pub team: Team,
    rehearsal: bool,
}

impl Call<'_> {
    /// `jobs`, or 0 in a rehearsal.
    pub fn jobs(&self, jobs: usize) -> usize {
        if self.rehearsal { 0 } else { jobs }
    }
}

/// Calls a kernel's `launch_unchecked` with the shape of a [`Call`], and then the kernel's own arguments.
macro_rules! call_kernel {
    ($call:ident, $launch:expr, $($argument:expr),* $(,)?) => {
        $launch($call.client, $call.cubes.clone(), $call.units, $call.address, $($argument),*)
    };
}
pub(crate) use call_kernel;

type Enqueue<'a> = Box<dyn Fn(Call, &mut dyn Iterator<Item = BufferArg>) + Send + Sync + 'a>;

/// A launch that is ready to be queued.
pub(crate) struct Launch<'a> {
    shape: LaunchShape,
    slots: Vec<Slot<'a>>,
    /// The step's allocations, if the kernel finds some of them by their addresses.
    addressed: Option<Allocations<'a>>,
    /// The same for all launches that run the same compiled kernel.
    variant: u64,
    enqueue: Enqueue<'a>,
    paging: Option<Paging<'a>>,
}

impl<'a> Launch<'a> {
    /// `bindings` are the kernel's buffer arguments in order, the written ones first. `enqueue` gets them back with
    /// the shape and the `constants`. Every compile-time argument of the kernel must come from the bindings, the
    /// shape or the constants, since those three and the closure's type identify the variant.
    ///
    /// # Safety
    ///
    /// The kernel that `enqueue` launches must stay within the buffers, must not write what another
    /// argument covers, and must touch no memory when [`Call::jobs`] is 0.
    pub unsafe fn new<const N: usize, C, F>(
        shape: LaunchShape,
        bindings: [Binding<'a>; N],
        constants: C,
        enqueue: F,
    ) -> Self
    where
        C: Copy + Hash + Send + Sync + 'a,
        F: Fn(Call, [Argument; N], C) + Send + Sync + 'a,
    {
        let counts = bindings
            .each_ref()
            .map(|binding| (binding.slots.len(), binding.atomic, binding.addressed.is_some()));
        let addressed = bindings.iter().find_map(|binding| binding.addressed);
        let mut variant = FxHasher::default();
        let LaunchShape { cubes: _, units, address, lanes, team } = shape;
        (type_name::<F>(), units, address, lanes, team, counts, constants).hash(&mut variant);

        let mut slots = Vec::with_capacity(counts.iter().map(|count| count.0).sum());
        let mut seen = Vec::new();
        let mut bound = 0;
        for Binding { slots: buffers, access, atomic, repeats, .. } in bindings {
            for (index, buffer) in buffers.into_iter().enumerate() {
                let alias = match (repeats, buffer) {
                    (Repeats::FirstArgument, _) => Some(index),
                    (Repeats::Unknown, Some(buffer)) => {
                        let key = (buffer.allocation().id(), buffer.dtype(), atomic);
                        let earlier =
                            seen.iter().find(|(other, _)| *other == key).map(|&(_, slot)| slot);
                        seen.extend(earlier.is_none().then_some((key, bound)));
                        earlier
                    }
                    _ => None,
                };
                match alias {
                    Some(slot) => (slots.len(), slot).hash(&mut variant),
                    None => bound += 1,
                }
                let own =
                    buffer.map_or(Slot::Padding(access), |buffer| Slot::Buffer(buffer, access));
                slots.push(alias.map_or(own, Slot::Alias));
            }
        }
        let enqueue: Enqueue = Box::new(move |call, args| {
            let arguments = counts.map(|(count, atomic, is_addressed)| Argument {
                slots: args.take(count).collect(),
                atomic,
                is_addressed,
            });
            enqueue(call, arguments, constants);
        });
        Self { shape, slots, addressed, variant: variant.finish(), enqueue, paging: None }
    }

    /// This launch, on a window that must first get some pages from the host.
    pub fn paged(self, paging: Paging<'a>) -> Self {
        Self { paging: Some(paging), ..self }
    }

    fn pages(&self) -> impl Iterator<Item = &Page<'a>> {
        self.paging.iter().flat_map(|paging| &paging.pages)
    }

    /// Queues the kernel, with `memory` for each slot that is not an alias.
    fn call(&self, client: &Client, rehearsal: bool, memory: impl Fn(usize, Slot) -> Handle) {
        let mut args = self.slots.iter().enumerate().map(|(index, &slot)| match slot {
            Slot::Alias(position) => BufferArg::alias(position, 0),
            // SAFETY: CubeCL takes the length from the handle, and no kernel of ours reads it.
            _ => unsafe { BufferArg::from_raw_parts(memory(index, slot), 0) },
        });
        let LaunchShape { cubes, units, address, lanes, team } = self.shape;
        let [x, y, z] = if rehearsal { [1; 3] } else { cubes };
        let cubes = CubeCount::Static(x, y, z);
        let units = CubeDim::new_1d(units);
        (self.enqueue)(Call { client, cubes, units, address, lanes, team, rehearsal }, &mut args);
    }

    /// How many slots write the allocation of `buffer`.
    fn writers_of(&self, buffer: &Buffer) -> usize {
        let writes = |slot: &&Slot| match slot {
            Slot::Buffer(other, access) => {
                *access != Access::Read && other.allocation().id() == buffer.allocation().id()
            }
            _ => false,
        };
        self.slots.iter().filter(writes).count()
    }

    /// A browser refuses a launch that binds a written allocation twice. A slot that only reads gets a copy instead.
    fn check_for_browser(&self) -> Checked {
        let is_shared =
            |slot: &Slot| matches!(slot, Slot::Buffer(own, _) if self.writers_of(own) > 1);
        if IN_BROWSER && self.slots.iter().any(is_shared) {
            let feature = "a way to write one allocation as two arrays of different kinds".into();
            return Err(ErrorKind::Unsupported { feature });
        }
        Ok(())
    }

    /// Compiles the variant, on memory that can be lost.
    fn rehearse(&self, client: &Client) -> Checked {
        let stage: Vec<_> = self.slots.iter().map(|_| client.empty(64)).collect();
        self.call(client, true, |index, _| stage[index].clone());
        Ok(client.check(&stage)?)
    }
}

/// The bytes between two slots of padding: a multiple of every device's alignment.
const PADDING_BYTES: usize = 512;

/// Rehearses new variants, and checks that no argument is the result of a failure.
fn prepare(device: &Device, cache: &mut LaunchCache, launches: &[Launch]) -> Checked {
    let client = device.client();
    for launch in launches {
        launch.check_for_browser()?;
        if !cache.rehearsed.contains(&launch.variant) {
            launch.rehearse(client)?;
            cache.rehearsed.insert(launch.variant);
        }
    }
    let slots = launches.iter().flat_map(|launch| &launch.slots);
    if slots.clone().any(|slot| matches!(slot, Slot::Buffer(buffer, _) if buffer.is_on_host())) {
        return Err(ErrorKind::Unexpected { name: "the host's memory in a kernel".into() });
    }
    if cache.padding.is_none() && slots.clone().any(|slot| matches!(slot, Slot::Padding(_))) {
        // A foreign device has no pools to stay out of, and refuses dedicated memory within a capture.
        let padding = [MAX_BINDINGS * PADDING_BYTES; 2].map(|bytes| match device.is_foreign() {
            true => client.empty(bytes),
            false => device.dedicated(bytes),
        });
        client.check(&padding)?;
        cache.padding = Some(padding);
    }
    let count = launches.iter().map(|launch| launch.slots.len()).sum();
    let mut seen = FxHashSet::with_capacity_and_hasher(count, FxBuildHasher);
    Ok(client.check(slots.filter_map(|slot| match slot {
        Slot::Buffer(buffer, _) if seen.insert(buffer.allocation().id()) => Some(buffer.handle().0),
        _ => None,
    }))?)
}

fn enqueue(device: &Device, cache: &LaunchCache, launches: &[Launch]) {
    let is_capturing = device.is_capturing();
    for launch in launches {
        launch.call(device.client(), false, |index, slot| {
            let (handle, access) = match (slot, &cache.padding) {
                (Slot::Buffer(buffer, access), _) => (buffer.handle().0, access),
                (Slot::Padding(access), Some(padding)) => {
                    (&padding[usize::from(access != Access::Read)], access)
                }
                _ => unreachable!("padding has been prepared, and an alias has no memory"),
            };
            if is_capturing && access == Access::Update {
                device.captures().note_update(handle);
            }
            match slot {
                Slot::Padding(_) => {
                    let place = index % MAX_BINDINGS;
                    let before = place * PADDING_BYTES;
                    let after = (MAX_BINDINGS - place - 1) * PADDING_BYTES;
                    handle.clone().offset_start(before as u64).offset_end(after as u64)
                }
                Slot::Buffer(buffer, Access::Read)
                    if IN_BROWSER && launch.writers_of(buffer) > 0 =>
                {
                    copy_of(device.client(), handle)
                }
                _ => handle.clone(),
            }
        });
    }
}

/// The allocations of the step that `launches` belong to, if any launch goes by address. They must be of one step.
fn addressed_by<'a>(launches: &[Launch<'a>]) -> Option<Allocations<'a>> {
    launches.iter().find_map(|launch| launch.addressed)
}

/// Puts the addresses that `launches` need in their table. The result keeps the memory in its place.
fn fill_addresses(launches: &[Launch]) -> Checked<Vec<BufferBinding>> {
    addressed_by(launches).map_or(Ok(Vec::new()), |own| own.addresses.fill(own.addressed()))
}

/// Launches that do nothing but bind the allocations that go by address. CubeCL keeps memory in its place for a
/// graph only if the graph binds it.
fn mentions<'a>(device: &Device, allocations: Allocations<'a>) -> Vec<Launch<'a>> {
    const SLOTS: usize = 256;
    let limits = device.limits();
    let shape = limits.shape(limits.vectors(false), Work::Scalar, 1, 0, AddressType::U32);
    let buffers: Vec<_> = allocations.addressed().collect();
    let launch = |buffers: &[&'a Buffer]| {
        let slots = (0..SLOTS).map(|slot| buffers.get(slot).copied());
        // SAFETY: the kernel touches no memory.
        unsafe {
            Launch::new(shape, [Binding::planned(Access::Read, slots)], (), |call, [all], ()| {
                mention::launch_unchecked(call.client, call.cubes, call.units, all.words());
            })
        }
    };
    buffers.chunks(SLOTS).map(launch).collect()
}

/// Queues `launches`, or none of them.
pub(crate) fn run(device: &Device, launches: &[Launch]) -> Checked {
    if let Some(paging) = launches.iter().find_map(|launch| launch.paging.as_ref()) {
        return run_paged(device, launches, paging.link);
    }
    device.exclusive(|client| {
        let addressed = addressed_by(launches);
        let _in_place = fill_addresses(launches)?;
        let mut cache = device.launch_cache();
        prepare(device, &mut cache, launches)?;
        if let Some(allocations) = addressed.filter(|_| device.is_capturing()) {
            let mentions = mentions(device, allocations);
            prepare(device, &mut cache, &mentions)?;
            enqueue(device, &cache, &mentions);
        }
        enqueue(device, &cache, launches);
        if addressed.is_some() && device.limits().is_cpu {
            // The CPU runtime frees memory at once, unless a queued launch binds it. There a flush waits for the work.
            client.flush()?;
        }
        Ok(())
    })
}

/// [`run`], with the copies that the launches need through `link`. If the device fails halfway, the arrays on the host
/// are spoiled, as those on the device would be.
fn run_paged(device: &Device, launches: &[Launch], link: &dyn Link) -> Checked {
    if device.is_capturing() {
        return Err(ErrorKind::Misuse {
            cause: "a graph cannot hold a step whose state is on the host".into(),
            remedy: "take the step outside the graph".into(),
        });
    }
    let pages = || launches.iter().flat_map(Launch::pages);
    let homes = || pages().filter_map(|page| page.home.allocation().host());
    homes().try_for_each(HostMemory::check)?;
    let _in_place = device.exclusive(|_| {
        let in_place = fill_addresses(launches)?;
        prepare(device, &mut device.launch_cache(), launches).map(|()| in_place)
    })?;
    let queued = launches.iter().try_for_each(|launch| {
        let queue = || {
            device.exclusive(|client| {
                enqueue(device, &device.launch_cache(), std::slice::from_ref(launch));
                Ok(client.check(launch.pages().map(|page| page.place.handle().0))?)
            })
        };
        match &launch.paging {
            Some(paging) => link.carry(paging.turn, &paging.pages, &queue),
            None => queue(),
        }
    });
    queued.and(link.finish()).inspect_err(|error| homes().for_each(|home| home.spoil(error)))
}

/// A graph of some launches.
pub(crate) struct Recorded {
    /// The first field, so that the graph is dropped while its memory is still in place.
    pub graph: Graph,
    _in_place: Vec<BufferBinding>,
}

/// Records `launches` as a graph, if the backend has graphs and no array is on the host. CubeCL needs them to run once beforehand.
///
/// The caller must keep their buffers for as long as it replays the graph.
pub(crate) fn record(device: &Device, launches: &[Launch]) -> Checked<Option<Recorded>> {
    /// A wait by a thread that does not go through cubestep can still fail a capture, so a failed capture is tried
    /// again.
    const TRIES: usize = 3;
    if launches.iter().any(|launch| launch.paging.is_some()) {
        return Ok(None);
    }
    let _no_waits = Gate::pass(device.client(), Holding::Capture);
    let attempt = || {
        device.exclusive(|client| {
            let _in_place = fill_addresses(launches)?;
            let mut cache = device.launch_cache();
            prepare(device, &mut cache, launches)?;
            if client.graph_prepare().is_err() || !client.is_capturing() {
                return Ok(None);
            }
            enqueue(device, &cache, launches);
            let started = client.start_capture().map(|()| enqueue(device, &cache, launches));
            // Stopping also ends a capture that was only prepared.
            let graph = started.and(client.stop_capture())?;
            device.captures().take();
            Ok(Some(Recorded { graph, _in_place }))
        })
    };
    (1..TRIES).fold(attempt(), |outcome, _| outcome.or_else(|_| attempt()))
}

impl Span {
    pub fn arg(&self) -> SpanLaunch {
        SpanLaunch::new(self.start, self.end, self.aligned.into())
    }

    /// Where `buffer` lies, when it is bound alone.
    pub fn origin_of(&self, buffer: &Buffer) -> OriginLaunch {
        OriginLaunch::new(0, self.origin(buffer.offset()))
    }
}
