//! The one way in which kernels reach a device.
//!
//! CubeCL marks every buffer that a failed launch would have written as unreadable, and for an update in place
//! those buffers are the model. So each variant of a kernel is first *rehearsed* on scratch memory, and every
//! argument of every launch in an operation is checked before the first is queued.

use std::any::type_name;
use std::hash::{Hash, Hasher};

use cubecl::client::Graph;
use cubecl::prelude::*;
use cubecl::server::Handle;
use cubestep_kernels::tile::memory::OriginLaunch;
use cubestep_kernels::tile::walk::{SpanLaunch, Team};
use cubestep_kernels::tile::words::WordsLaunch;
use rustc_hash::{FxBuildHasher, FxHashSet, FxHasher};

use super::buffer::Buffer;
use super::capture::{Gate, Holding};
use super::client::browser::{IN_BROWSER, copy_of};
use super::device::{Device, LaunchCache};
use crate::error::{Checked, ErrorKind};
use crate::plan::limits::{LaunchShape, MAX_BINDINGS};
use crate::plan::span::Span;

/// What a kernel does with an argument.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    /// The old contents mean nothing once the launch has been asked for.
    Write,
    /// The old contents are state, which stays whole if the launch does not run.
    Update,
}

/// The buffers of one argument of a kernel, each in a *slot*.
pub(crate) struct Binding<'a> {
    /// `None` is a slot that is never touched.
    slots: Vec<Option<&'a Buffer>>,
    access: Access,
    atomic: bool,
    repeats: Repeats,
}

/// Which slots repeat an allocation that is bound earlier. A browser refuses to bind an allocation twice.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Repeats {
    /// Any slot may be a repeat, and the launch finds out which are.
    Unknown,
    /// No slot is a repeat: a planner has given each allocation one slot.
    None,
    /// Each slot repeats the slot of the same number in the launch's first argument.
    FirstArgument,
}

impl<'a> Binding<'a> {
    pub fn reads(buffers: impl IntoIterator<Item = &'a Buffer>) -> Self {
        Self::listed(Access::Read, buffers)
    }

    pub fn writes(buffers: impl IntoIterator<Item = &'a Buffer>) -> Self {
        Self::listed(Access::Write, buffers)
    }

    pub fn updates(buffers: impl IntoIterator<Item = &'a Buffer>) -> Self {
        Self::listed(Access::Update, buffers)
    }

    fn listed(access: Access, buffers: impl IntoIterator<Item = &'a Buffer>) -> Self {
        Self { repeats: Repeats::Unknown, ..Self::planned(access, buffers.into_iter().map(Some)) }
    }

    /// Slots that a planner has filled, each with a different allocation or with none.
    pub fn planned(access: Access, slots: impl IntoIterator<Item = Option<&'a Buffer>>) -> Self {
        Self { slots: slots.into_iter().collect(), access, atomic: false, repeats: Repeats::None }
    }

    /// The `count` slots of the launch's first argument, to be read.
    pub fn same_as_first(count: usize) -> Self {
        Self { repeats: Repeats::FirstArgument, ..Self::planned(Access::Read, vec![None; count]) }
    }

    /// Binds words as atomics, for 16-bit arrays in which a word may have two writers.
    pub fn atomic(self, atomic: bool) -> Self {
        Self { atomic, ..self }
    }
}

/// What one slot is bound to.
#[derive(Clone, Copy)]
enum Slot<'a> {
    Buffer(&'a Buffer, Access),
    /// The same allocation as the bound slot of this number.
    Alias(usize),
    Padding(Access),
}

/// A [`Binding`] as CubeCL takes it.
pub(crate) struct Argument {
    slots: Vec<BufferArg>,
    atomic: bool,
}

impl Argument {
    /// For a parameter that is one slice.
    pub fn slice(mut self) -> BufferArg {
        self.slots.pop().expect("the binding of a slice has one buffer")
    }

    pub fn slots(self) -> Vec<BufferArg> {
        self.slots
    }

    pub fn words(self) -> WordsLaunch {
        match self.atomic {
            true => WordsLaunch::new(Vec::new(), self.slots),
            false => WordsLaunch::new(self.slots, Vec::new()),
        }
    }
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
    /// The same for all launches that run the same compiled kernel.
    variant: u64,
    enqueue: Enqueue<'a>,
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
        let counts = bindings.each_ref().map(|binding| (binding.slots.len(), binding.atomic));
        let mut variant = FxHasher::default();
        let LaunchShape { cubes: _, units, address, lanes, team } = shape;
        (type_name::<F>(), units, address, lanes, team, counts, constants).hash(&mut variant);

        let mut slots = Vec::with_capacity(counts.iter().map(|count| count.0).sum());
        let mut seen = Vec::new();
        let mut bound = 0;
        for Binding { slots: buffers, access, atomic, repeats } in bindings {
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
            let arguments = counts
                .map(|(count, atomic)| Argument { slots: args.take(count).collect(), atomic });
            enqueue(call, arguments, constants);
        });
        Self { shape, slots, variant: variant.finish(), enqueue }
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
    if cache.padding.is_none() && slots.clone().any(|slot| matches!(slot, Slot::Padding(_))) {
        let padding = [(); 2].map(|()| device.dedicated(MAX_BINDINGS * PADDING_BYTES));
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
    let is_capturing = device.client().is_capturing();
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

/// Queues `launches`, or none of them.
pub(crate) fn run(device: &Device, launches: &[Launch]) -> Checked {
    device.exclusive(|_| {
        let mut cache = device.launch_cache();
        prepare(device, &mut cache, launches).map(|()| enqueue(device, &cache, launches))
    })
}

/// Records `launches` as a graph, if the backend has graphs. CubeCL needs them to run once beforehand.
pub(crate) fn record(device: &Device, launches: &[Launch]) -> Checked<Option<Graph>> {
    /// A wait by a thread that does not go through cubestep can still fail a capture, so a failed capture is tried
    /// again.
    const TRIES: usize = 3;
    let _no_waits = Gate::pass(device.client(), Holding::Capture);
    let attempt = || {
        device.exclusive(|client| {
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
            Ok(Some(graph))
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
