//! The arguments of a kernel that are memory.

use std::borrow::Cow;

use cubecl::prelude::BufferArg;
use cubestep_kernels::tile::words::{Reach, WordsLaunch};

use super::addresses::AddressList;
use crate::plan::slots::Slots;
use crate::runtime::buffer::Buffer;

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
#[derive(Clone)]
pub(crate) struct Binding<'a> {
    /// `None` is a slot that is never touched.
    pub(super) slots: Vec<Option<&'a Buffer>>,
    pub(super) access: Access,
    pub(super) atomic: bool,
    pub(super) repeats: Repeats,
    /// If this is set, there are no slots, and the kernel finds some of these allocations by their addresses.
    pub(super) addressed: Option<Allocations<'a>>,
}

/// Which slots repeat an allocation that is bound earlier. A browser refuses to bind an allocation twice.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Repeats {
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
        Self {
            slots: slots.into_iter().collect(),
            access,
            atomic: false,
            repeats: Repeats::None,
            addressed: None,
        }
    }

    /// The `count` slots of the launch's first argument, to be read.
    pub fn same_as_first(count: usize) -> Self {
        Self { repeats: Repeats::FirstArgument, ..Self::planned(Access::Read, vec![None; count]) }
    }

    pub fn binds(&self, buffer: &Buffer) -> bool {
        self.slots.iter().flatten().any(|&own| std::ptr::eq(own, buffer))
    }

    /// Binds `new` wherever `old` is bound.
    pub fn replace(&mut self, old: &Buffer, new: &'a Buffer) {
        for slot in self.slots.iter_mut().flatten().filter(|own| std::ptr::eq(**own, old)) {
            *slot = new;
        }
    }

    pub fn has_no_slots(&self) -> bool {
        self.slots.is_empty()
    }

    /// Binds words as atomics, for 16-bit arrays in which a word may have two writers.
    pub fn atomic(self, atomic: bool) -> Self {
        Self { atomic, ..self }
    }
}

/// A view of each allocation that a step's weights and gradients lie in, as its plan numbers them.
#[derive(Clone, Copy)]
pub(crate) struct Allocations<'a> {
    /// The allocations of the weights that the optimizer keeps between steps. They come first.
    pub kept: &'a [Buffer],
    pub given: &'a [Cow<'a, Buffer>],
    pub addresses: &'a AddressList,
}

impl<'a> Allocations<'a> {
    fn view(self, number: usize) -> &'a Buffer {
        self.kept.get(number).unwrap_or_else(|| &self.given[number - self.kept.len()])
    }

    /// Those that kernels find by their addresses.
    pub(super) fn addressed(self) -> impl Iterator<Item = &'a Buffer> {
        self.addresses.allocations().iter().map(move |&number| self.view(number))
    }

    pub fn bind(self, access: Access, slots: &Slots) -> Binding<'a> {
        match slots {
            Slots::Bound(list) => {
                Binding::planned(access, list.iter().map(|slot| slot.map(|own| self.view(own))))
            }
            Slots::Addressed => Binding { addressed: Some(self), ..Binding::planned(access, []) },
        }
    }
}

/// A [`Binding`] as CubeCL takes it.
pub(crate) struct Argument {
    pub(super) slots: Vec<BufferArg>,
    pub(super) atomic: bool,
    pub(super) is_addressed: bool,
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
        let reach = match self.is_addressed {
            true => Reach::Addresses { is_atomic: self.atomic },
            false => Reach::Slots,
        };
        match self.atomic {
            true => WordsLaunch::new(Vec::new(), self.slots, reach),
            false => WordsLaunch::new(self.slots, Vec::new(), reach),
        }
    }
}
