//! What a device allows, and the launch shapes that follow from it. Nothing here touches a device.

use cubecl::ir::features::MmaConfig;
use cubecl::ir::{ElemType, FloatKind};
use cubecl::prelude::{AddressType, DeviceProperties};
use cubestep_kernels::matrix::fragments::{FRAGMENT, LANES, PLANE};
use cubestep_kernels::tile::walk::{NARROW_LANES, NARROW_UNITS, TILE, Team};

use crate::backend::Backend;
use crate::check;

/// Bindings in a launch. 256 gradients fill most of the 4 KiB that CUDA and ROCm give to a kernel's
/// arguments, at 16 bytes each with 64-bit lengths, and the rest of a step needs a few more.
pub(crate) const MAX_BINDINGS: usize = 256 + 16;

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
    /// The shared memory of a cube.
    pub shared_bytes: usize,
    /// Whether the device has the matrix instructions that Muon's kernel is written for.
    pub has_matrix_cores: bool,
    /// The f16 elements that those kernels move in one vector.
    pub halves_in_a_vector: usize,
    pub nvidia: Option<Nvidia>,
    /// The processors of a GPU, if its driver counts them, and otherwise 1.
    pub processors: usize,
    /// Whether it is a CPU with registers of 512 bits.
    pub has_wide_registers: bool,
    /// Whether a kernel can reach an allocation by its address, with no binding.
    pub has_addresses: bool,
    /// The f32 elements in a vector.
    lanes: usize,
    vector_access: bool,
}

/// The latest of NVIDIA's generations whose own kernel a device runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Nvidia {
    Ampere,
    Hopper,
}

/// How a launch moves its elements. The spans and the shape of a launch must come from the same value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Vectors {
    pub lanes: usize,
    /// Whether an array of scalars can be read as vectors.
    pub access: bool,
    /// Whether some array has fewer than 32 bits an element.
    pub narrow: bool,
}

/// The kind of work that a team is sized for.
#[derive(Clone, Copy)]
pub(crate) enum Work {
    /// Reads and writes each element.
    Stream,
    /// Updates the tiles of one tensor.
    UpdateOne,
    /// Updates tiles that it looks up in a table.
    UpdateMany,
    /// Moves the rows of a table of splats.
    Rows,
    /// Reads each element, and ends with a sum over the team.
    Measure,
    /// As `Measure`, for tiles that it looks up in a table.
    MeasureMany,
    /// As `MeasureMany`, for the terms of a rule.
    Survey,
    /// As `UpdateMany`, with a second moment that is factored into rows and columns.
    UpdateFactored,
    /// As `Survey`, with such a moment.
    SurveyFactored,
    /// Goes over matrices. The team's units form a square.
    Square,
    /// Adds up partial sums.
    Reduce,
    /// Computes one number.
    Scalar,
}

/// The shape of one launch. All of it but `cubes` is compiled into the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LaunchShape {
    pub cubes: [u32; 3],
    pub units: u32,
    pub address: AddressType,
    pub lanes: usize,
    pub team: Team,
}

/// CubeCL takes each of AMD's cards whose name begins with gfx12 for RDNA4. gfx1250 has other matrix
/// instructions, and LLVM ends the process on those of RDNA4.
fn is_mistaken_for_rdna4(fingerprint: &str) -> bool {
    fingerprint.strip_prefix("hip-kernel_gfx12").is_some_and(|rest| !rest.starts_with('0'))
}

impl Limits {
    /// These limits, lowered to at most the given values.
    pub fn restricted(&self, max_buffer_bytes: u64, max_bindings: usize) -> Self {
        Self {
            max_buffer_bytes: max_buffer_bytes.min(self.max_buffer_bytes),
            max_bindings: max_bindings.min(self.max_bindings),
            // The devices that have few bindings have no addresses either.
            has_addresses: self.has_addresses && max_bindings >= self.max_bindings,
            ..*self
        }
    }

    /// These limits, without the kernel that only Hopper runs.
    pub fn portable(&self) -> Self {
        Self { nvidia: self.nvidia.min(Some(Nvidia::Ampere)), ..*self }
    }

    /// The limits that decide how much memory a run takes, as a usual device of `backend` has them.
    pub fn typical(backend: Backend) -> Self {
        let is_cuda = backend == Backend::Cuda;
        let has_addresses = matches!(backend, Backend::Cuda | Backend::Rocm | Backend::Cpu);
        Self {
            max_buffer_bytes: check::addressable(if has_addresses { 1 << 34 } else { 1 << 31 }),
            max_bindings: MAX_BINDINGS,
            max_cubes: 65_535,
            max_units: 1024,
            is_cpu: backend == Backend::Cpu,
            shared_bytes: 48 << 10,
            has_matrix_cores: is_cuda,
            halves_in_a_vector: LANES,
            nvidia: is_cuda.then_some(Nvidia::Ampere),
            processors: 1,
            has_wide_registers: false,
            has_addresses,
            lanes: 4,
            vector_access: true,
        }
    }

    /// The most f32 that one buffer holds.
    pub fn capacity(&self) -> usize {
        self.max_buffer_bytes as usize / size_of::<f32>()
    }

    pub fn new(
        properties: &DeviceProperties,
        wgsl: bool,
        has_addresses: bool,
        nvidia: Option<Nvidia>,
    ) -> Self {
        let hardware = &properties.hardware;
        let is_cpu = hardware.num_cpu_cores.is_some();
        let addressable = if wgsl || !properties.supports_address(AddressType::U64) {
            1 << 31
        } else {
            isize::MAX as u64
        };
        // A whole cache line on the CPU, which LLVM splits where registers are narrower.
        let vector_bytes = if is_cpu { 64 } else { 16 };
        let [half, single] = [FloatKind::F16, FloatKind::F32].map(ElemType::Float);
        let m = FRAGMENT as u32;
        let planes = [hardware.plane_size_min, hardware.plane_size_max];
        let fragment = MmaConfig { a_type: half, b_type: half, cd_type: single, m, n: m, k: m };
        Self {
            max_buffer_bytes: properties.memory.max_page_size.min(addressable),
            max_bindings: MAX_BINDINGS.min(hardware.max_bindings as usize),
            max_cubes: hardware.max_cube_count.0.min(hardware.max_cube_count.1),
            max_units: hardware.max_units_per_cube.min(hardware.max_cube_dim.0) as usize,
            is_cpu,
            shared_bytes: hardware.max_shared_memory_size,
            has_matrix_cores: !wgsl
                && planes == [PLANE as u32; 2]
                && properties.features.matmul.cmma.contains(&fragment)
                && !is_mistaken_for_rdna4(&properties.identity.fingerprint),
            halves_in_a_vector: hardware.max_vector_size.clamp(LANES / 2, LANES),
            nvidia,
            processors: hardware.num_streaming_multiprocessors.unwrap_or(1) as usize,
            has_wide_registers: is_cpu && hardware.load_width >= 512,
            lanes: vector_bytes / size_of::<f32>(),
            // WGSL cannot view an array of scalars as vectors.
            vector_access: !wgsl && properties.memory.alignment >= vector_bytes as u64,
            has_addresses,
        }
    }

    /// The vectors of a launch, which is `narrow` if some array has fewer than 32 bits an element.
    pub fn vectors(&self, narrow: bool) -> Vectors {
        let lanes = if narrow { NARROW_LANES } else { self.lanes };
        Vectors { lanes, access: self.vector_access, narrow }
    }

    /// The most f32 that one buffer holds, in whole tiles.
    pub fn max_piece(&self) -> usize {
        self.capacity() / TILE * TILE
    }

    pub fn team(&self, vectors: Vectors, work: Work) -> Team {
        // Measured on H100 and H200. A table's lookups are hidden only by many small cubes.
        let units: usize = match work {
            _ if self.is_cpu => 1,
            Work::Scalar => 1,
            // As large as a row of a narrow update, which also keeps enough of its small tiles in flight.
            Work::UpdateOne
            | Work::UpdateMany
            | Work::MeasureMany
            | Work::Survey
            | Work::UpdateFactored
            | Work::SurveyFactored
                if vectors.narrow =>
            {
                NARROW_UNITS
            }
            Work::Stream | Work::UpdateOne => 512,
            Work::UpdateMany | Work::Rows => 256,
            Work::Square => 1 << (self.max_units.min(256).ilog2() / 2 * 2),
            Work::Measure | Work::MeasureMany => 128,
            Work::Survey => 128,
            // Each unit first finds its row and column, so it should have many elements.
            Work::UpdateFactored => 128,
            Work::SurveyFactored => 64,
            Work::Reduce => 1024,
        };
        Team {
            units: units.min(1 << self.max_units.ilog2()),
            vector_access: vectors.access,
            narrow: vectors.narrow,
            has_ptx: self.nvidia.is_some(),
        }
    }

    /// The shape for `jobs` jobs, which cover `elements` in all. A team takes one job at a time.
    pub fn shape(
        &self,
        vectors: Vectors,
        work: Work,
        jobs: usize,
        elements: usize,
        address: AddressType,
    ) -> LaunchShape {
        let team = self.team(vectors, work);
        let (cubes, units) = if team.solo() {
            // Each thread count is compiled apart, so only two counts are used.
            let alone = elements <= FEW_ELEMENTS || jobs <= 1;
            ([1; 3], if alone { 1 } else { self.max_units })
        } else {
            (self.grid(jobs), team.units)
        };
        LaunchShape { cubes, units: units as u32, address, lanes: vectors.lanes, team }
    }

    /// The shape with a cube of `units` for each job, for a kernel that only a GPU runs.
    pub fn cubes_of(&self, units: usize, jobs: usize, address: AddressType) -> LaunchShape {
        let team = Team { units, ..self.team(self.vectors(false), Work::Square) };
        LaunchShape {
            cubes: self.grid(jobs),
            units: units as u32,
            address,
            lanes: self.lanes,
            team,
        }
    }

    fn grid(&self, jobs: usize) -> [u32; 3] {
        let rows = jobs.div_ceil(self.max_cubes as usize).max(1);
        [jobs.div_ceil(rows).max(1) as u32, rows as u32, 1]
    }
}

/// The narrowest indices for arrays that end at element `reach`. 32-bit indices use only half their range, so that
/// a kernel can step past the end of a segment without wrapping.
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
        shared_bytes: 32 << 10,
        has_matrix_cores: false,
        halves_in_a_vector: 4,
        nvidia: None,
        processors: 1,
        has_wide_registers: false,
        lanes: 4,
        vector_access: true,
        has_addresses: false,
    };
    pub const WITH_CORES: Limits = Limits { has_matrix_cores: true, ..METAL };
    pub const CPU: Limits =
        Limits { is_cpu: true, has_addresses: true, lanes: 16, max_units: 8, ..METAL };

    pub fn with_bindings(max_bindings: usize) -> Limits {
        Limits { max_bindings, ..METAL }
    }

    #[test]
    fn a_grid_covers_its_jobs_within_the_limit_on_cubes() {
        let vectors = METAL.vectors(false);
        for jobs in [1, 65_535, 65_536, 131_071, 1 << 20] {
            let [x, y, z] =
                METAL.shape(vectors, Work::Stream, jobs, jobs * TILE, AddressType::U32).cubes;
            assert!(x <= 65_535 && y <= 65_535 && z == 1);
            assert!((jobs..jobs + y as usize).contains(&(x as usize * y as usize)));
        }
    }

    #[test]
    fn a_team_is_a_power_of_two_that_fits_a_cube() {
        let limits = Limits { max_units: 192, ..METAL };
        assert_eq!(limits.team(limits.vectors(false), Work::Reduce).units, 128);
    }

    #[test]
    fn indices_widen_before_they_could_wrap() {
        assert_eq!(address_for((1 << 31) - 1), AddressType::U32);
        assert_eq!(address_for(1 << 31), AddressType::U64);
    }
}
