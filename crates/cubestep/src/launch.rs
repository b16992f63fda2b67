//! The one way in which kernels reach a device.
//!
//! CubeCL marks every buffer that a failed launch would have written as unreadable, and for an update
//! in place that is the model. So each variant of a kernel is first *rehearsed* on scratch memory,
//! and every argument of every launch in an operation is checked before the first is queued.

use std::any::type_name;
use std::hash::{BuildHasher, Hash};
use std::sync::PoisonError;

use cubecl::prelude::*;
use cubecl::server::Handle;
use cubestep_kernels::memory::PlaceLaunch;
use cubestep_kernels::walk::SpanLaunch;
use cubestep_kernels::words::WordsLaunch;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::buffer::Allocation;
use crate::error::Checked;
use crate::limits::Grid;
use crate::plan::Span;
use crate::{Buffer, Device};

/// What a device remembers between launches.
#[derive(Default)]
pub(crate) struct Rehearsals {
    /// The variants that are known to compile.
    passed: FxHashSet<u64>,
    /// One small allocation for each position of a binding, for slots that hold nothing.
    padding: Vec<Handle>,
}

const SCRATCH_BYTES: usize = 64;

/// What one buffer argument of a kernel is bound to.
#[derive(Clone, Copy)]
enum Binding<'a> {
    Allocation(&'a Allocation),
    /// The same allocation as the binding at this position.
    Alias(usize),
    Padding,
}

/// A launch that is ready to be queued.
pub(crate) struct Launch<'a> {
    grid: Grid,
    bindings: Vec<Binding<'a>>,
    /// Whether the first argument is bound as atomics.
    atomic: bool,
    variant: u64,
    enqueue: Box<dyn Fn(Call) + Send + Sync + 'a>,
}

/// What a launch's closure hands to its kernel.
pub(crate) struct Call<'a> {
    pub client: &'a Client,
    pub cubes: CubeCount,
    pub units: CubeDim,
    pub address: AddressType,
    pub args: Args,
    rehearsal: bool,
}

/// A launch's buffers, in the order in which they were listed.
pub(crate) struct Args {
    list: std::vec::IntoIter<BufferArg>,
    /// Whether the next argument is bound as atomics.
    atomic: bool,
}

impl Args {
    pub fn buffer(&mut self) -> BufferArg {
        self.list.next().expect("a launch lists each of its kernel's buffers")
    }

    pub fn slots(&mut self, count: usize) -> Vec<BufferArg> {
        (0..count).map(|_| self.buffer()).collect()
    }

    pub fn words(&mut self, count: usize) -> WordsLaunch {
        let slots = self.slots(count);
        match std::mem::take(&mut self.atomic) {
            true => WordsLaunch::new(Vec::new(), slots),
            false => WordsLaunch::new(slots, Vec::new()),
        }
    }
}

impl Call<'_> {
    /// `jobs`, or 0 in a rehearsal.
    pub fn jobs(&self, jobs: usize) -> usize {
        if self.rehearsal { 0 } else { jobs }
    }
}

impl<'a> Launch<'a> {
    /// `buffers` lists the kernel's buffer arguments in order, the written ones first, with `None`
    /// for a slot that is never touched. `variant` is whatever else the kernel is compiled for,
    /// beyond the type of `enqueue`.
    ///
    /// # Safety
    ///
    /// The kernel that `enqueue` launches must stay within `buffers`, must not write what another
    /// argument covers, and must touch no memory when [`Call::jobs`] is 0.
    pub unsafe fn new<F: Fn(Call) + Send + Sync + 'a>(
        grid: Grid,
        buffers: impl IntoIterator<Item = Option<&'a Buffer>>,
        variant: impl Hash,
        enqueue: F,
    ) -> Self {
        // SAFETY: the caller's promise is the same.
        unsafe { Self::with_atomics(grid, 0, buffers, variant, enqueue) }
    }

    /// The same, but unless `atomics` is 0, it counts the buffers of the first argument, and
    /// [`Args::words`] binds them as atomics.
    ///
    /// # Safety
    ///
    /// As for [`new`](Self::new).
    pub unsafe fn with_atomics<F: Fn(Call) + Send + Sync + 'a>(
        grid: Grid,
        atomics: usize,
        buffers: impl IntoIterator<Item = Option<&'a Buffer>>,
        variant: impl Hash,
        enqueue: F,
    ) -> Self {
        let buffers = buffers.into_iter();
        let room = buffers.size_hint().0;
        let mut bindings = Vec::with_capacity(room);
        let mut positions = FxHashMap::with_capacity_and_hasher(room, FxBuildHasher);
        let mut aliases = Vec::new();
        for (index, buffer) in buffers.enumerate() {
            let next = index - aliases.len();
            bindings.push(buffer.map_or(Binding::Padding, |buffer| {
                let allocation = buffer.allocation();
                let key = (allocation.id(), buffer.dtype(), index < atomics);
                let position = *positions.entry(key).or_insert(next);
                if position == next {
                    return Binding::Allocation(allocation);
                }
                aliases.push((index, position));
                Binding::Alias(position)
            }));
        }
        let shape = (grid.units, grid.address, bindings.len(), aliases, atomics);
        Self {
            grid,
            bindings,
            atomic: atomics > 0,
            variant: FxBuildHasher.hash_one((type_name::<F>(), variant, shape)),
            enqueue: Box::new(enqueue),
        }
    }

    fn call(&self, client: &Client, scratch: &[Handle], rehearsal: bool) {
        let args = self.bindings.iter().enumerate().map(|(index, binding)| {
            let memory = match *binding {
                Binding::Alias(position) => return BufferArg::alias(position, 0),
                Binding::Allocation(allocation) if !rehearsal => allocation.binding().clone(),
                _ => scratch[index].clone().binding(),
            };
            // SAFETY: CubeCL takes the length from the handle, and no kernel of ours reads it.
            unsafe { BufferArg::from_raw_parts_binding(memory, 0) }
        });
        let [x, y, z] = if rehearsal { [1; 3] } else { self.grid.cubes };
        (self.enqueue)(Call {
            client,
            cubes: CubeCount::Static(x, y, z),
            units: CubeDim::new_1d(self.grid.units),
            address: self.grid.address,
            args: Args { list: args.collect::<Vec<_>>().into_iter(), atomic: self.atomic },
            rehearsal,
        });
    }
}

/// Launches whose kernels compile and whose arguments are sound.
pub(crate) struct Ready<'a> {
    client: &'a Client,
    launches: &'a [Launch<'a>],
    padding: &'a [Handle],
}

impl Ready<'_> {
    pub fn enqueue(&self) {
        for launch in self.launches {
            launch.call(self.client, self.padding, false);
        }
    }
}

/// Queues `launches`, or none of them.
pub(crate) fn run(device: &Device, launches: &[Launch]) -> Checked {
    when_ready(device, launches, |_, ready| {
        ready.enqueue();
        Ok(())
    })
}

/// Rehearses and checks `launches`, and hands them to `then` with no other work in between.
pub(crate) fn when_ready<T: Send + 'static>(
    device: &Device,
    launches: &[Launch],
    then: impl FnOnce(&Client, Ready) -> Checked<T> + Send,
) -> Checked<T> {
    device.exclusive(|client| {
        let mut known = device.rehearsals().lock().unwrap_or_else(PoisonError::into_inner);
        let scratch =
            |count| -> Vec<_> { (0..count).map(|_| client.empty(SCRATCH_BYTES)).collect() };
        for launch in launches {
            if !known.passed.contains(&launch.variant) {
                let stage = scratch(launch.bindings.len());
                launch.call(client, &stage, true);
                client.check(&stage)?;
                known.passed.insert(launch.variant);
            }
            let padded = launch.bindings.iter().rposition(|b| matches!(b, Binding::Padding));
            let lacking = padded.map_or(0, |last| (last + 1).saturating_sub(known.padding.len()));
            if lacking > 0 {
                let more = scratch(lacking);
                client.check(&more)?;
                known.padding.extend(more);
            }
        }
        let bindings = launches.iter().flat_map(|launch| &launch.bindings);
        let count = launches.iter().map(|launch| launch.bindings.len()).sum();
        let mut seen = FxHashSet::with_capacity_and_hasher(count, FxBuildHasher);
        client.check(bindings.filter_map(|binding| match *binding {
            Binding::Allocation(allocation) if seen.insert(allocation.id()) => {
                Some(allocation.handle())
            }
            _ => None,
        }))?;
        let ready = Ready { client, launches, padding: &known.padding };
        then(client, ready)
    })
}

impl Span {
    pub fn arg(&self) -> SpanLaunch {
        SpanLaunch::new(self.start, self.end, self.aligned.into())
    }

    /// Where `buffer` lies, when it is bound alone.
    pub fn place(&self, buffer: &Buffer) -> PlaceLaunch {
        PlaceLaunch::new(0, self.origin(buffer.offset()))
    }
}
