//! What a device allows, and the launch shapes that follow from it. Nothing here touches a device.

use cubecl::prelude::{AddressType, DeviceProperties};
use cubestep_kernels::walk::{NARROW_LANES, NARROW_UNITS, TILE, Team};

/// Bindings in a launch. 256 gradients fill most of the 4 KiB that CUDA and ROCm give to a kernel's
/// arguments, at 16 bytes each with 64-bit lengths, and the rest of a step needs a few more.
const MAX_BINDINGS: usize = 256 + 16;

/// Below this many elements, one thread finishes before the CPU runtime has woken the others.
const FEW_ELEMENTS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Limits {
    pub max_buffer_bytes: u64,
    pub max_bindings: usize,
    /// Cubes along one axis of a grid.
    pub max_cubes: u32,
    /// Units in a cube: on the CPU, threads.
    pub max_units: usize,
    pub is_cpu: bool,
    /// Elements in a vector.
    pub lanes: usize,
    pub vector_access: bool,
    /// Whether these are the limits of a launch in which some array has fewer than 32 bits.
    pub narrow: bool,
}

/// The kind of work that a team is sized for.
#[derive(Clone, Copy)]
pub(crate) enum Work {
    /// Reads and writes each element.
    Stream,
    /// The same, after looking its tile up in a table.
    Table,
    /// Reads each element, and ends with a sum over the team.
    Measure,
    /// Adds up partial sums.
    Reduce,
}

/// The shape of one launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub cubes: [u32; 3],
    pub units: u32,
    pub address: AddressType,
}

impl Limits {
    pub fn new(properties: &DeviceProperties, wgsl: bool) -> Self {
        let hardware = &properties.hardware;
        let is_cpu = hardware.num_cpu_cores.is_some();
        let addressable = if wgsl || !properties.supports_address(AddressType::U64) {
            1 << 31
        } else {
            isize::MAX as u64
        };
        // A whole cache line on the CPU, which LLVM splits where registers are narrower.
        let vector_bytes = if is_cpu { 64 } else { 16 };
        Self {
            max_buffer_bytes: properties.memory.max_page_size.min(addressable),
            max_bindings: MAX_BINDINGS.min(hardware.max_bindings as usize),
            max_cubes: hardware.max_cube_count.0.min(hardware.max_cube_count.1),
            max_units: hardware.max_units_per_cube.min(hardware.max_cube_dim.0) as usize,
            is_cpu,
            lanes: vector_bytes / size_of::<f32>(),
            // WGSL cannot view an array of scalars as vectors.
            vector_access: !wgsl && properties.memory.alignment >= vector_bytes as u64,
            narrow: false,
        }
    }

    /// The limits of a launch, which is `narrow` if some array has fewer than 32 bits.
    pub fn of_launch(&self, narrow: bool) -> Self {
        Self { narrow, lanes: if narrow { NARROW_LANES } else { self.lanes }, ..*self }
    }

    /// The most f32 that one buffer holds, in whole tiles.
    pub fn max_piece(&self) -> usize {
        self.max_buffer_bytes as usize / size_of::<f32>() / TILE * TILE
    }

    pub fn team(&self, work: Work) -> Team {
        // Measured on H100 and H200. A table's lookups are hidden only by many small cubes.
        let units: usize = match work {
            _ if self.is_cpu => 1,
            Work::Stream => 512,
            Work::Table => 256,
            Work::Measure => 128,
            Work::Reduce => 1024,
        };
        Team {
            units: units.min(1 << self.max_units.ilog2()),
            vector_access: self.vector_access,
            narrow: self.narrow,
        }
    }

    /// The team of a cube that takes one tile. In a narrow launch it is as large as a row of an update,
    /// which also keeps enough of those smaller tiles in flight.
    pub fn tile_team(&self, work: Work) -> Team {
        let team = self.team(work);
        Team { units: if self.narrow { team.units.min(NARROW_UNITS) } else { team.units }, ..team }
    }

    /// The grid for `jobs` jobs of `team`, which cover `elements` in all.
    pub fn grid(&self, team: Team, jobs: usize, elements: usize, address: AddressType) -> Grid {
        if team.solo() {
            // Each thread count is compiled apart, so there are only two.
            let alone = elements <= FEW_ELEMENTS || jobs <= 1;
            return Grid {
                cubes: [1; 3],
                units: if alone { 1 } else { self.max_units as u32 },
                address,
            };
        }
        let rows = jobs.div_ceil(self.max_cubes as usize).max(1);
        Grid {
            cubes: [jobs.div_ceil(rows).max(1) as u32, rows as u32, 1],
            units: team.units as u32,
            address,
        }
    }
}

/// The narrowest indices for arrays that end at element `reach`. 32-bit ones are left half their
/// range, so that a kernel can step past the end of a segment without wrapping.
pub(crate) fn address_for(reach: usize) -> AddressType {
    if reach < 1 << 31 { AddressType::U32 } else { AddressType::U64 }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub const METAL: Limits = Limits {
        max_buffer_bytes: 1 << 31,
        max_bindings: 28,
        max_cubes: 65_535,
        max_units: 1024,
        is_cpu: false,
        lanes: 4,
        vector_access: true,
        narrow: false,
    };

    #[test]
    fn a_grid_covers_its_jobs_within_the_limit_on_cubes() {
        let team = METAL.team(Work::Stream);
        for jobs in [1, 65_535, 65_536, 131_071, 1 << 20] {
            let [x, y, z] = METAL.grid(team, jobs, jobs * TILE, AddressType::U32).cubes;
            assert!(x <= 65_535 && y <= 65_535 && z == 1);
            assert!((jobs..jobs + y as usize).contains(&(x as usize * y as usize)));
        }
    }

    #[test]
    fn a_team_is_a_power_of_two_that_fits_a_cube() {
        let limits = Limits { max_units: 192, ..METAL };
        assert_eq!(limits.team(Work::Reduce).units, 128);
    }

    #[test]
    fn indices_widen_before_they_could_wrap() {
        assert_eq!(address_for((1 << 31) - 1), AddressType::U32);
        assert_eq!(address_for(1 << 31), AddressType::U64);
    }
}
