//! The inputs of a recorded training step.

use burn::tensor::{Bool, Float, Int, Tensor};

use crate::tensors::{Primitive, primitive_of, tensor_of};

/// What a [recorded](crate::Optimizer::record) training step takes: a tensor, a tuple of up to four batches, or `()`.
/// It cannot be implemented outside this crate.
pub trait Batch: Clone + sealed::Tensors {}

impl<B: Clone + sealed::Tensors> Batch for B {}

pub(super) mod sealed {
    use super::Primitive;

    pub trait Tensors {
        /// Appends the primitive of each tensor, or `None` for a tensor that has none.
        fn list(&self, out: &mut Vec<Option<Primitive>>);

        /// This batch, with `new` in place of its tensors.
        fn with(self, new: &mut impl Iterator<Item = Primitive>) -> Self;
    }
}

macro_rules! tensors {
    ($($kind:ident),*) => {$(
        impl<const D: usize> sealed::Tensors for Tensor<D, $kind> {
            fn list(&self, out: &mut Vec<Option<Primitive>>) {
                out.push(primitive_of(self.clone().without_autodiff().into_dispatch()));
            }

            fn with(self, new: &mut impl Iterator<Item = Primitive>) -> Self {
                let Some(new) = new.next().map(|new| Self::from_dispatch(tensor_of(new))) else { return self };
                match self.gradient_checkpointing_strategy() {
                    Some(strategy) => new.autodiff().with_gradient_checkpointing_strategy(strategy),
                    None => new,
                }
            }
        }
    )*};
}

tensors!(Float, Int, Bool);

macro_rules! tuples {
    ($(($($item:ident $index:tt),*))*) => {$(
        #[allow(unused_variables, clippy::unused_unit, reason = "one of the tuples is empty")]
        impl<$($item: sealed::Tensors),*> sealed::Tensors for ($($item,)*) {
            fn list(&self, out: &mut Vec<Option<Primitive>>) {
                $(self.$index.list(out);)*
            }

            fn with(self, new: &mut impl Iterator<Item = Primitive>) -> Self {
                ($(self.$index.with(new),)*)
            }
        }
    )*};
}

tuples!(() (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3));
