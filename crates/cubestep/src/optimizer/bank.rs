//! Slabs of state. The tensors of one bank share their kernels, so they can share launches.

use cubestep_kernels::control::PLAN_HEAD;
use cubestep_kernels::state::Storage;

use super::blocks;
use super::group::Group;
use super::precision::Encoding;
use super::schedule::Kernels;
use super::stored::Stored;
use crate::error::Checked;
use crate::{Buffer, DType, Device};

/// Elements on which each part starts: a GPU's cache line of f32.
const LINE: usize = 32;

pub(super) struct Bank {
    pub kernels: Kernels,
    pub coefficients: usize,
    pub encoding: Encoding,
    /// Elements that the parts' seats span.
    pub len: usize,
    /// The weights that the optimizer owns.
    pub weights: Buffer,
    /// The rule's arrays, and then the master weights if there are any.
    pub arrays: Vec<Buffer>,
    /// Each part's count of steps.
    pub steps: Buffer,
    /// Each part's plan for the present step.
    pub plans: Buffer,
}

/// How far a bank that is being laid out has been filled.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fill {
    encoding: Encoding,
    parts: usize,
    elements: usize,
    state: usize,
    owned_weights: usize,
}

/// Where one part lies in its bank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Seat {
    pub index: usize,
    /// In the master weights, and in a slab of gradients.
    pub elements: usize,
    /// In the rule's arrays: the same, unless those are words of blocks.
    pub state: usize,
    /// In the slab of owned weights, if the part has any there.
    pub weights: usize,
}

impl Fill {
    pub fn new(encoding: Encoding) -> Self {
        Self { encoding, parts: 0, elements: 0, state: 0, owned_weights: 0 }
    }

    /// Seats `len` elements, unless an array would pass `capacity`.
    ///
    /// In f32, the state of weights that were `adopted` at some offset is put as far into its cache line
    /// as they are, so that both can be moved in vectors.
    pub fn seat(&mut self, len: usize, adopted: Option<usize>, capacity: usize) -> Option<Seat> {
        let shift = adopted.filter(|_| self.encoding == Encoding::F32).unwrap_or(0) % LINE;
        let seat = Seat {
            index: self.parts,
            elements: self.elements.next_multiple_of(LINE) + shift,
            state: self.state.next_multiple_of(LINE) + shift,
            weights: self.owned_weights.next_multiple_of(LINE),
        };
        let (elements, state) = (seat.elements + len, seat.state + state_len(self.encoding, len));
        if elements.max(state) > capacity || self.parts == capacity / MAX_PLAN {
            return None;
        }
        (self.parts, self.elements, self.state) = (self.parts + 1, elements, state);
        if adopted.is_none() {
            self.owned_weights = seat.weights + len;
        }
        Some(seat)
    }
}

fn state_len(encoding: Encoding, len: usize) -> usize {
    if encoding.state.in_blocks() { blocks::words(len) } else { len }
}

/// The most values in a part's plan. A bank's plans must fit one buffer too.
const MAX_PLAN: usize = PLAN_HEAD + super::group::MAX_COEFFICIENTS;

impl Bank {
    /// A bank of zeros for tensors of `group`, and of any group that has the same kernels.
    pub fn new(device: &Device, group: &Group, fill: &Fill) -> Checked<Self> {
        let (zeros, encoding) = (|dtype, len| Buffer::zeroed(device, dtype, len), fill.encoding);
        let dtype = match encoding.state {
            Storage::F32 => DType::F32,
            Storage::Bf16 => DType::Bf16,
            Storage::Blocks(_) => DType::U32,
        };
        let state = group.state.iter().map(|_| zeros(dtype, fill.state));
        let master = encoding.master.then(|| zeros(DType::F32, fill.elements));
        Ok(Self {
            kernels: group.kernels,
            coefficients: group.coefficients(),
            encoding,
            len: fill.elements,
            weights: zeros(encoding.weights, fill.owned_weights)?,
            arrays: state.chain(master).collect::<Checked<_>>()?,
            steps: zeros(DType::U32, fill.parts)?,
            plans: zeros(DType::U32, fill.parts * (PLAN_HEAD + group.coefficients()))?,
        })
    }

    /// The rule's arrays, and the master weights.
    pub fn state_and_master(&self) -> (&[Buffer], Option<&Buffer>) {
        let (state, master) =
            self.arrays.split_at(self.arrays.len() - usize::from(self.encoding.master));
        (state, master.first())
    }

    /// Array number `array` of the rule, for the `len` elements at `seat`.
    pub fn state(&self, array: usize, seat: &Seat, len: usize) -> Stored {
        let view = self.arrays[array].view(seat.state..seat.state + state_len(self.encoding, len));
        match self.encoding.state {
            Storage::F32 => Stored::Plain(view),
            Storage::Bf16 => Stored::Bf16(view),
            Storage::Blocks(codes) => Stored::Blocks(view, len, codes[array]),
        }
    }

    /// The master weights of the `len` elements at `seat`.
    pub fn master(&self, seat: &Seat, len: usize) -> Option<Buffer> {
        Some(self.state_and_master().1?.view(seat.elements..seat.elements + len))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn state_follows_the_alignment_of_adopted_weights() {
        let mut fill = Fill::new(Encoding::F32);
        let seat = |index, state, weights| Some(Seat { index, elements: state, state, weights });
        assert_eq!(fill.seat(5, None, 1000), seat(0, 0, 0));
        assert_eq!(fill.seat(40, Some(67), 1000), seat(1, 35, 32));
        assert_eq!(fill.seat(905, None, 1000), None);
        assert_eq!(fill.seat(904, None, 1000), seat(2, 96, 32));
    }

    #[test]
    fn the_padding_of_blocks_counts_towards_the_capacity() {
        let mut fill = Fill::new(Encoding { state: Storage::Blocks(&[]), ..Encoding::F32 });
        assert_eq!((0..9).map_while(|_| fill.seat(1, None, 1000)).count(), 3);
    }
}
