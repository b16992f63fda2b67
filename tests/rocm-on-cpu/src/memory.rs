//! The memory that a cube reaches, with the checks for stray accesses and for races.

use std::collections::BTreeMap;

use crate::wave::Wave;

/// What registers and shared memory hold until they are written: a NaN, and an index far out of range.
pub const POISON: u32 = 0x7fed_7fed;

/// The upper halves of the flat addresses that stand for shared and for private memory.
pub const SHARED_SPACE: u64 = 0x1000_0000;
pub const PRIVATE_SPACE: u64 = 0x2000_0000;

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
    Atomic,
}

/// The waves that have used a byte of shared memory since a barrier, with a bit for each wave.
#[derive(Clone, Copy, Default)]
struct Users {
    barrier: u32,
    readers: u32,
    writers: u32,
}

pub struct Memory {
    /// The end of each allocation, by its start.
    allocations: BTreeMap<u64, u64>,
    /// The start and the end of the allocation of the last access.
    last: (u64, u64),
    shared: Vec<u8>,
    users: Vec<Users>,
    /// How many barriers have been passed, in all cubes.
    barriers: u32,
}

impl Memory {
    pub fn new(allocations: BTreeMap<u64, u64>, shared_bytes: usize) -> Self {
        Self {
            allocations,
            last: (0, 0),
            shared: vec![0; shared_bytes],
            users: vec![Users::default(); shared_bytes],
            barriers: 0,
        }
    }

    pub fn begin_cube(&mut self) {
        for word in self.shared.chunks_mut(4) {
            word.copy_from_slice(&POISON.to_le_bytes()[..word.len()]);
        }
    }

    pub fn pass_barrier(&mut self) {
        self.barriers += 1;
    }

    /// The host's address of the `size` bytes that a lane has at a flat address. They stay valid
    /// until the next call.
    #[inline(always)]
    pub fn locate(
        &mut self,
        wave: &mut Wave,
        lane: usize,
        address: u64,
        size: usize,
        access: Access,
    ) -> *mut u8 {
        let offset = address as u32 as usize;
        match address >> 32 {
            SHARED_SPACE => {
                assert!(offset + size <= self.shared.len(), "shared memory has no byte {offset}");
                if access != Access::Atomic {
                    self.check_for_race(wave.index, offset, size, access);
                }
                self.shared[offset..].as_mut_ptr()
            }
            PRIVATE_SPACE => {
                let of_lane = wave.private.len() / wave.lanes;
                assert!(offset + size <= of_lane, "private memory has no byte {offset}");
                wave.private[lane * of_lane + offset..].as_mut_ptr()
            }
            _ => {
                let holds =
                    |(start, end)| start <= address && address.saturating_add(size as u64) <= end;
                if !holds(self.last) {
                    let nearest = self.allocations.range(..=address).next_back();
                    self.last = nearest.map_or((0, 0), |(&start, &end)| (start, end));
                    assert!(holds(self.last), "no allocation holds {size} bytes at {address:#x}");
                }
                address as *mut u8
            }
        }
    }

    /// The lanes of one wave move in step, so only different waves can race.
    fn check_for_race(&mut self, wave: usize, offset: usize, size: usize, access: Access) {
        let own_bit = 1 << wave;
        for users in &mut self.users[offset..offset + size] {
            if users.barrier != self.barriers {
                *users = Users { barrier: self.barriers, ..Users::default() };
            }
            let rivals = if access == Access::Write {
                users.writers |= own_bit;
                users.writers | users.readers
            } else {
                users.readers |= own_bit;
                users.writers
            };
            assert!(rivals & !own_bit == 0, "two waves race for byte {offset} of shared memory");
        }
    }
}
