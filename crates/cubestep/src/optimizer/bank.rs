//! Slabs of state. The tensors of one bank share their kernels, so they can share launches.

use super::group::Group;
use super::schedule::Kernels;
use crate::error::Checked;
use crate::{Buffer, Device};
use cubestep_kernels::control::PLAN_HEAD;

/// Elements in a GPU's cache line, on which each part's state starts.
const LINE: usize = 32;

pub(super) struct Bank {
    pub kernels: Kernels,
    pub coefficients: usize,
    /// Elements in each state array.
    pub len: usize,
    pub state: Vec<Buffer>,
    /// Each part's count of steps.
    pub steps: Buffer,
    /// Each part's plan for the present step.
    pub plans: Buffer,
}

/// How far a bank that is being laid out has been filled.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Fill {
    parts: usize,
    state: usize,
    pub owned_weights: usize,
}

/// Where one part lies in its bank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Seat {
    pub index: usize,
    pub state: usize,
    /// In the slab of owned weights, if the part has any there.
    pub weights: usize,
}

impl Fill {
    /// Seats `len` elements, unless they pass `capacity`.
    ///
    /// The state of weights that were `adopted` at some offset is put as far into its cache line as
    /// they are, so that both can be moved in vectors.
    pub fn seat(&mut self, len: usize, adopted: Option<usize>, capacity: usize) -> Option<Seat> {
        let seat = Seat {
            index: self.parts,
            state: self.state.next_multiple_of(LINE) + adopted.unwrap_or(0) % LINE,
            weights: self.owned_weights.next_multiple_of(LINE),
        };
        if seat.state + len > capacity || self.parts == capacity / MAX_PLAN {
            return None;
        }
        self.parts += 1;
        self.state = seat.state + len;
        if adopted.is_none() {
            self.owned_weights = seat.weights + len;
        }
        Some(seat)
    }
}

/// The most values in a part's plan. A bank's plans must fit one buffer too.
const MAX_PLAN: usize = PLAN_HEAD + super::group::MAX_COEFFICIENTS;

impl Bank {
    /// A bank of zeros for tensors of `group`, and of any group that has the same kernels.
    pub fn new(device: &Device, group: &Group, fill: &Fill) -> Checked<Self> {
        let zeros = |len| Buffer::of_value(device, len, 0.0f32);
        Ok(Self {
            kernels: group.kernels,
            coefficients: group.coefficients(),
            len: fill.state,
            state: group.state.iter().map(|_| zeros(fill.state)).collect::<Checked<_>>()?,
            steps: Buffer::of_value(device, fill.parts, 0u32)?,
            plans: zeros(fill.parts * (PLAN_HEAD + group.coefficients()))?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn state_follows_the_alignment_of_adopted_weights() {
        let mut fill = Fill::default();
        let seat = |index, state, weights| Some(Seat { index, state, weights });
        assert_eq!(fill.seat(5, None, 1000), seat(0, 0, 0));
        assert_eq!(fill.seat(40, Some(67), 1000), seat(1, 35, 32));
        assert_eq!(fill.seat(905, None, 1000), None);
        assert_eq!(fill.seat(904, None, 1000), seat(2, 96, 32));
    }
}
