//! Runs a dispatch packet as a card's command processor would: one cube after another, and in a cube
//! each wave up to its next barrier.
//!
//! LLVM's "User Guide for AMDGPU Backend" lays out the kernel descriptor, and the registers that a
//! wave starts with.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::memory::{Memory, POISON};
use crate::module::{Family, Module};
use crate::syntax::{EXEC, FIRST_VECTOR, NULL, TRAP_REGISTERS};
use crate::wave::{ScalarRegisters, State, Wave};

/// HSA's `hsa_kernel_dispatch_packet_t`.
#[repr(C)]
pub struct Packet {
    _header: u32,
    cube_size: [u16; 4],
    /// In units, and not in cubes.
    grid_size: [u32; 3],
    _private_bytes: u32,
    shared_bytes: u32,
    descriptor: u64,
    arguments: u64,
    _rest: [u64; 2],
}

/// What a kernel asks of the card.
struct Descriptor {
    /// Of each lane.
    private_bytes: usize,
    entry: u64,
    vector_registers: usize,
    /// The scalar register that gets the cube's position along its first wanted axis.
    first_position_register: usize,
    wants_position: [bool; 3],
    /// A bit for each of the pointers that the first scalar registers can hold.
    wanted_pointers: u64,
    /// The words of the arguments that the scalar registers after those pointers hold. HIP's own copy has some.
    preloaded: Range<usize>,
    lanes: usize,
}

impl Descriptor {
    fn at(module: &Module, address: u64) -> Self {
        let bytes = &module.image[(address - module.base()) as usize..];
        let field = |offset: usize, size: usize| {
            bytes[offset..offset + size]
                .iter()
                .rev()
                .fold(0, |high, &low| high << 8 | u64::from(low))
        };
        let resources_1 = field(48, 4);
        let resources_2 = field(52, 4);
        let properties = field(56, 2);
        assert_eq!((resources_1 >> 12) & 0xff, 0xf0, "it rounds or flushes unlike IEEE 754");
        let preload = field(58, 2) as usize;
        let preloaded = (preload >> 7)..(preload >> 7) + (preload & 0x7f);
        // The first 256 bytes of such a kernel are for cards that cannot preload.
        let skipped = if preloaded.is_empty() { 0 } else { 256 };
        Self {
            private_bytes: field(4, 4) as usize,
            entry: address.wrapping_add(field(16, 8)) + skipped,
            preloaded,
            // CDNA's accumulators are kept after all 256 ordinary registers.
            vector_registers: match module.family {
                Family::Cdna => 512,
                _ => 8 * (resources_1 as usize % 64 + 1),
            },
            first_position_register: (resources_2 as usize >> 1) & 31,
            wants_position: [7, 8, 9].map(|bit| (resources_2 >> bit) & 1 == 1),
            wanted_pointers: properties & 0x3f,
            lanes: if (properties >> 10) & 1 == 1 { 32 } else { 64 },
        }
    }

    /// The scalar registers that each wave of the cube at `position` starts with.
    fn first_scalars(
        &self,
        packet: &Packet,
        family: Family,
        position: [u32; 3],
    ) -> ScalarRegisters {
        let mut scalars = [POISON; _];
        scalars[NULL..].fill(0);

        // The registers of each pointer, and its value. No kernel here uses those that are 0.
        let pointers =
            [(4, 0), (2, &raw const *packet as u64), (2, 0), (2, packet.arguments), (2, 0), (2, 0)];
        let mut next = 0;
        for (bit, (registers, value)) in pointers.into_iter().enumerate() {
            if (self.wanted_pointers >> bit) & 1 == 1 {
                scalars[next] = value as u32;
                scalars[next + 1] = (value >> 32) as u32;
                next += registers;
            }
        }
        for (register, word) in (next..).zip(self.preloaded.clone()) {
            // SAFETY: the arguments are in the host's memory, and the compiler preloads only words that they have.
            scalars[register] = unsafe { (packet.arguments as *const u32).add(word).read() };
        }

        if family == Family::Rdna4 {
            scalars[TRAP_REGISTERS + 9] = position[0];
            scalars[TRAP_REGISTERS + 7] = position[1] | position[2] << 16;
        } else {
            let wanted = (0..3).filter(|&axis| self.wants_position[axis]);
            for (register, axis) in (self.first_position_register..).zip(wanted) {
                scalars[register] = position[axis];
            }
        }
        scalars
    }
}

/// The position of number `index` in a box of `size`.
fn position(index: u64, [width, height, _]: [u32; 3]) -> [u32; 3] {
    let row = (index / u64::from(width)) as u32;
    [(index % u64::from(width)) as u32, row % height, row / height]
}

/// Returns whether the kernel ended with no fault. `allocations` has the end of each by its start.
pub fn run(module: &Module, packet: &Packet, mut allocations: BTreeMap<u64, u64>) -> bool {
    let packet_address = &raw const *packet as u64;
    allocations.insert(module.base(), module.base() + module.image.len() as u64);
    allocations.insert(packet_address, packet_address + size_of::<Packet>() as u64);
    let mut memory = Memory::new(allocations, packet.shared_bytes as usize);

    let mut current = 0;
    let all_cubes = AssertUnwindSafe(|| run_cubes(module, packet, &mut memory, &mut current));
    let has_ended = catch_unwind(all_cubes).is_ok();
    if !has_ended {
        let kernel = module.descriptors.iter().find(|(_, address)| **address == packet.descriptor);
        let kernel = kernel.map_or("a kernel", |(symbol, _)| symbol.trim_end_matches(".kd"));
        eprintln!("rocm-on-cpu: a fault in {kernel}, at `{}`", module.instructions[current].text);
    }
    has_ended
}

/// `current` is kept at the index of the instruction that runs.
fn run_cubes(module: &Module, packet: &Packet, memory: &mut Memory, current: &mut usize) {
    let descriptor = Descriptor::at(module, packet.descriptor);
    let cube_size = [0, 1, 2].map(|axis| u32::from(packet.cube_size[axis]));
    let grid = [0, 1, 2].map(|axis| packet.grid_size[axis].div_ceil(cube_size[axis]));

    // A unit finds its position in `v0`, with ten bits for each axis.
    let units = 0..cube_size.iter().product::<u32>().into();
    let packed = |[x, y, z]: [u32; 3]| x | y << 10 | z << 20;
    let units: Vec<_> = units.map(|unit| packed(position(unit, cube_size))).collect();
    let units_of_waves: Vec<_> = units.chunks(descriptor.lanes).collect();
    let Descriptor { lanes, vector_registers, private_bytes, .. } = descriptor;
    let new_wave = |index| Wave::new(index, lanes, vector_registers, private_bytes);
    let mut waves: Vec<_> = (0..units_of_waves.len()).map(new_wave).collect();

    // The last cube goes first, so that no kernel can rely on the usual order.
    for cube in (0..grid.map(u64::from).iter().product()).rev() {
        let scalars = descriptor.first_scalars(packet, module.family, position(cube, grid));
        for wave in &mut waves {
            let units = units_of_waves[wave.index];
            wave.scalars = scalars;
            wave.vectors[FIRST_VECTOR][..units.len()].copy_from_slice(units);
            wave.set_mask(EXEC, u64::MAX >> (64 - units.len()));
            wave.next_address = descriptor.entry;
            wave.state = State::Running;
        }
        memory.begin_cube();
        while waves.iter().any(|wave| wave.state != State::Ended) {
            memory.pass_barrier();
            // Nor can a kernel rely on an order of its waves.
            waves.reverse();
            for wave in waves.iter_mut().filter(|wave| wave.state != State::Ended) {
                run_to_barrier(module, wave, memory, current);
            }
        }
    }
}

fn run_to_barrier(module: &Module, wave: &mut Wave, memory: &mut Memory, current: &mut usize) {
    wave.state = State::Running;
    while wave.state == State::Running {
        let index = (wave.next_address - module.base()) as usize / 4;
        let instruction = &module.instructions[index];
        *current = index;
        wave.next_address += instruction.bytes;
        let Some(action) = &instruction.action else {
            panic!("the interpreter does not know `{}`", instruction.text);
        };
        action(wave, memory);
    }
}
