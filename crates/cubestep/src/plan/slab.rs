//! Where parts lie in a *slab*: one allocation for each array, which many tensors share.

use crate::tensor::state::{Role, StateSpec};

/// The alignment of each part, in elements: a GPU's cache line of f32.
pub(crate) const LINE: usize = 32;

/// The most room that a slab keeps in each array for tensors that are added later.
const MAX_SPARE: usize = 1 << 23;

/// Where one part lies in its slab.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SlabOffsets {
    /// The part's number among the slab's parts. It indexes their step counts and factors.
    pub index: usize,
    /// The part's first element in each array, in the order of the specs.
    pub arrays: Box<[usize]>,
}

/// A length for each array of a slab, and a number of parts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct SlabSize {
    pub parts: usize,
    pub arrays: Vec<usize>,
}

impl SlabSize {
    pub fn add(&mut self, other: &Self) {
        self.parts += other.parts;
        self.arrays.resize(other.arrays.len(), 0);
        self.arrays.iter_mut().zip(&other.arrays).for_each(|(own, other)| *own += other);
    }
}

/// How far a slab has been filled.
#[derive(Clone, Debug)]
pub(crate) struct SlabLayout {
    pub used: SlabSize,
    pub room: SlabSize,
}

/// What one part needs of a slab.
#[derive(Clone, Copy)]
pub(crate) struct PartSize<'a> {
    pub elements: usize,
    pub shape: Option<&'a [usize]>,
    pub owns_weights: bool,
    /// How far into a cache line its arrays begin. State can move in vectors only if it is aligned as the adopted
    /// weights are.
    pub shift: usize,
}

impl PartSize<'_> {
    /// The length of the buffer that the part takes in the array of `spec`.
    pub fn buffer_len(&self, spec: &StateSpec) -> usize {
        match spec.role {
            Role::Weights if !self.owns_weights => 0,
            _ => spec.storage.buffer_len(spec.extent.len(self.elements, self.shape)),
        }
    }
}

impl SlabLayout {
    /// An empty slab, with room for `capacity` elements in each of `arrays` arrays.
    pub fn new(arrays: usize, capacity: usize, max_parts: usize) -> Self {
        Self {
            used: SlabSize { parts: 0, arrays: vec![0; arrays] },
            room: SlabSize { parts: max_parts, arrays: vec![capacity; arrays] },
        }
    }

    /// Gives `part` a place, if every array has room for it.
    pub fn place(&mut self, specs: &[StateSpec], part: PartSize) -> Option<SlabOffsets> {
        let mut starts = Vec::new();
        let mut ends = Vec::new();
        for ((spec, &used), &room) in specs.iter().zip(&self.used.arrays).zip(&self.room.arrays) {
            let len = part.buffer_len(spec);
            let mut start = if len == 0 { 0 } else { used.next_multiple_of(LINE) + part.shift };
            // A part that fills a whole buffer gives up its shift.
            if used == 0 && start + len > room {
                start = 0;
            }
            starts.push(start);
            ends.push(Some(used.max(start + len)).filter(|&end| end <= room)?);
        }
        let index = Some(self.used.parts).filter(|&index| index < self.room.parts)?;
        self.used = SlabSize { parts: index + 1, arrays: ends };
        Some(SlabOffsets { index, arrays: starts.into() })
    }

    /// Fixes the slab's size, before it is allocated.
    ///
    /// `earlier` is what earlier small slabs of its kind hold. If that is at least four times this slab's size,
    /// tensors are being added one by one, and the slab keeps a quarter of `earlier` spare. So the number of slabs,
    /// and of launches, grows only with the logarithm of the number of calls.
    pub fn fix_size(&mut self, earlier: &SlabSize) {
        let used = &self.used;
        let grows = earlier.parts >= 4 * used.parts
            && earlier.arrays.iter().zip(&used.arrays).all(|(earlier, used)| *earlier >= 4 * used);
        let spare = |earlier: Option<&usize>| match earlier {
            Some(&earlier) if grows && earlier > 0 => {
                (earlier / 4 + earlier.min(LINE)).min(MAX_SPARE)
            }
            _ => 0,
        };
        self.room.parts = self.room.parts.min(used.parts + spare(Some(&earlier.parts)));
        for (index, room) in self.room.arrays.iter_mut().enumerate() {
            // Each part takes at least a line, though the last in a slab does not use all of it.
            let lines = earlier
                .arrays
                .get(index)
                .map(|&len| if len > 0 { len.max(earlier.parts * LINE) } else { 0 });
            *room = (*room).min(used.arrays[index] + spare(lines.as_ref()));
        }
    }
}

#[cfg(test)]
mod tests {
    use cubestep_kernels::number::blocks::Code;

    use super::*;
    use crate::tensor::state::{Extent, Storage, WEIGHTS};

    fn specs(storage: Storage) -> [StateSpec; 2] {
        [
            StateSpec::new("m", Role::Rule, storage),
            StateSpec::new(WEIGHTS, Role::Weights, Storage::F32),
        ]
    }

    fn owned(elements: usize) -> PartSize<'static> {
        PartSize { elements, shape: None, owns_weights: true, shift: 0 }
    }

    #[test]
    fn state_follows_the_alignment_of_adopted_weights() {
        let mut layout = SlabLayout::new(2, 1000, 9);
        let specs = specs(Storage::F32);
        let mut place = |part| layout.place(&specs, part).map(|offsets| offsets.arrays.to_vec());
        assert_eq!(place(owned(5)), Some(vec![0, 0]));
        assert_eq!(
            place(PartSize { owns_weights: false, shift: 3, ..owned(40) }),
            Some(vec![35, 0])
        );
        assert_eq!(place(owned(905)), None);
        assert_eq!(place(owned(904)), Some(vec![96, 32]));
    }

    #[test]
    fn the_padding_of_blocks_counts_towards_the_capacity() {
        let mut layout = SlabLayout::new(2, 1000, 9);
        let specs = specs(Storage::Block8(Code::Signed));
        assert_eq!((0..9).map_while(|_| layout.place(&specs, owned(1))).count(), 3);
    }

    #[test]
    fn an_array_takes_the_room_of_its_extent() {
        let spec = |extent| StateSpec { extent, ..specs(Storage::F32)[0] };
        let mut layout = SlabLayout::new(3, 1000, 9);
        let matrix = PartSize { shape: Some(&[50, 40]), ..owned(2000) };
        assert!(
            layout
                .place(&[Extent::Row, Extent::Column, Extent::Tensor].map(spec), matrix)
                .is_some()
        );
        assert_eq!(layout.used.arrays, [50, 40, 1]);
    }

    #[test]
    fn tensors_that_come_one_by_one_share_few_slabs_with_little_to_spare() {
        let specs = specs(Storage::F32);
        for len in [1, 8, 1000, 100_000] {
            let mut earlier = SlabSize::default();
            let mut slabs = Vec::<SlabLayout>::new();
            for _ in 0..1000 {
                if slabs.last_mut().and_then(|slab| slab.place(&specs, owned(len))).is_none() {
                    slabs.last().into_iter().for_each(|last| earlier.add(&last.used));
                    let mut slab = SlabLayout::new(2, 1 << 30, 1 << 20);
                    slab.place(&specs, owned(len));
                    slab.fix_size(&earlier);
                    slabs.push(slab);
                }
            }
            let room: usize = slabs.iter().map(|slab| slab.room.arrays[0]).sum();
            assert!(slabs.len() < 40 && room < 1300 * len.next_multiple_of(LINE), "{len}: {room}");
        }
    }
}
