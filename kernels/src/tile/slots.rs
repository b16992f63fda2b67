//! A kernel argument that binds several allocations.

use std::ops::{Deref, DerefMut};

use cubecl::prelude::*;

/// The allocations that an array's segments lie in. Each takes a binding of its own, which is called a *slot*.
///
/// In a kernel this is a [`Sequence`]. On the host it is much cheaper than a `Sequence`, which looks up the element
/// type and adds to the kernel's identity for each of hundreds of buffers.
pub struct Slots<E: CubePrimitive>(Sequence<Box<[E]>>);

impl<E: CubePrimitive> Deref for Slots<E> {
    type Target = Sequence<Box<[E]>>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<E: CubePrimitive> DerefMut for Slots<E> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl<E: CubePrimitive> CubeType for Slots<E> {
    type ExpandType = SequenceExpand<Box<[E]>>;
}

/// What a compiled kernel depends on in a `Slots` argument.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SlotsKey {
    count: usize,
    /// Each slot that repeats an earlier binding, and the position of that binding.
    aliases: Vec<(usize, usize)>,
}

impl<E: CubePrimitive> LaunchArg for Slots<E> {
    type RuntimeArg = Vec<BufferArg>;
    type CompilationArg = SlotsKey;

    fn register(buffers: Vec<BufferArg>, launcher: &mut KernelLauncher) -> SlotsKey {
        let size = launcher.with_scope(|scope| E::__expand_size(scope));
        let count = buffers.len();
        let mut aliases = Vec::new();
        for (slot, buffer) in buffers.into_iter().enumerate() {
            if let BufferArg::Alias { input_pos, .. } = buffer {
                aliases.push((slot, input_pos));
            }
            launcher.register_buffer(buffer, size);
        }
        SlotsKey { count, aliases }
    }

    fn expand(key: &SlotsKey, builder: &mut KernelBuilder) -> SequenceExpand<Box<[E]>> {
        let buffers = (0..key.count).map(|slot| BufferCompilationArg {
            inplace: key.aliases.iter().find(|alias| alias.0 == slot).map(|alias| alias.1),
        });
        <Sequence<Box<[E]>> as LaunchArg>::expand(&buffers.collect(), builder)
    }
}

/// Runs `body` with the run-time `slot` as a compile-time constant below `count`.
pub fn choose(slot: u32, _count: usize, mut body: impl FnMut(usize)) {
    body(slot as usize);
}

/// [`choose()`] in a kernel: one `switch`, which `match` cannot write for a varying number of arms.
pub mod choose {
    use cubecl::prelude::*;

    pub fn expand(
        scope: &Scope,
        slot: NativeExpand<u32>,
        count: usize,
        mut body: impl FnMut(&Scope, NativeExpand<usize>),
    ) {
        match slot.constant() {
            _ if count == 1 => body(scope, 0usize.into()),
            Some(slot) => body(scope, slot.as_usize().into()),
            None => {
                let mut switch = switch_expand(scope, slot, |scope| body(scope, 0usize.into()));
                for arm in 1..count {
                    switch = switch.case(scope, arm as u32, |scope| body(scope, arm.into()));
                }
                switch.finish(scope);
            }
        }
    }
}
