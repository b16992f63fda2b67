//! The memory that rules need within a step, and that holds nothing between steps. It is allocated as tensors are
//! added, so a step allocates none.

use std::collections::HashMap;

use cubestep_kernels::step::survey;
use cubestep_kernels::tile::lines::LineKind;
use cubestep_kernels::tile::walk::TILE;

use super::slab::bound_arrays;
use crate::check;
use crate::checkpoint::TensorSchema;
use crate::dtype::DType;
use crate::error::Checked;
use crate::plan::batch::{TableSize, most_arrays};
use crate::plan::limits::Limits;
use crate::plan::lines;
use crate::plan::rounds::{MatrixKind, WorkRoom};
use crate::plan::segment::SurveyPlace;
use crate::plan::state::Extent;
use crate::rules::phases::{KernelsId, WorkMemory};
use crate::runtime::{Buffer, Device};

/// Kernels index the scratch memory with 32 bits.
const MAX_WORDS: u64 = check::addressable((1 << 31) - 1);

#[derive(Clone, Default)]
pub(in crate::optimizer) struct Scratch {
    /// Each surveyed part's sums and lines. They take the first `used` words.
    pub words: Option<Buffer>,
    used: usize,
    pub work: Option<WorkMemory>,
    pub room: WorkRoom,
    /// How many matrices of each kind are iterated.
    counts: HashMap<MatrixKind, usize>,
    /// The size of the largest table. Each plan allocates its own table.
    pub table: TableSize,
}

/// The kind of the lines of `tensor`, whose matrices have `rows` and `columns`, if they have state.
fn line_kind(
    tensor: &TensorSchema,
    kernels: KernelsId,
    (rows, columns): (usize, usize),
    limits: &Limits,
) -> Option<LineKind> {
    let extents = tensor.specs.iter().map(|spec| spec.extent);
    let arrays = extents.filter(|extent| matches!(extent, Extent::Row | Extent::Column)).count();
    if arrays == 0 || tensor.range.is_empty() {
        return None;
    }
    let spare_bindings = most_arrays(limits).saturating_sub(bound_arrays(&tensor.specs, kernels));
    Some(lines::kind_of(rows, columns, arrays, spare_bindings))
}

impl Scratch {
    /// Gives a part of `len` elements of `tensor` its place, if its rule has a survey. [`allocate`](Self::allocate)
    /// must follow.
    pub fn place(
        &mut self,
        device: &Device,
        kernels: KernelsId,
        tensor: &TensorSchema,
        len: usize,
    ) -> Option<SurveyPlace> {
        kernels.has_survey.then_some(())?;
        let shape = tensor.shape.as_deref().unwrap_or_default();
        let kind = kernels
            .iteration
            .filter(|_| len > 0)
            .map(|iteration| iteration.kind_of(shape, device.limits()));
        let (rows, columns) = match (kind, shape) {
            (Some(kind), _) => (kind.rows, kind.columns),
            (None, &[.., rows, columns]) => (rows, columns),
            (None, _) => (1, 0),
        };
        if let Some(kind) = kind {
            *self.counts.entry(kind).or_default() += 1;
        }

        let sums = self.used / 4;
        // A part that begins off a vector boundary may have one more tile.
        let lines = self.used.saturating_add(survey::scratch_words(len / TILE + 2));
        let line_kind = line_kind(tensor, kernels, (rows, columns), device.limits());
        let of_lines =
            line_kind.map_or(0, |own| own.scratch_words(len / (rows * columns), rows, columns));
        self.used = lines.saturating_add(of_lines.next_multiple_of(4));
        Some(SurveyPlace { rows, columns, sums, lines, kind, line_kind })
    }

    /// Checks that any step can be planned, and allocates whatever has become too small.
    pub fn allocate(&mut self, device: &Device) -> Checked {
        self.table.check(device.limits())?;
        let (held, most) = (
            self.words.as_ref().map_or(0, Buffer::len),
            MAX_WORDS.min(device.limits().capacity() as u64),
        );
        if self.used > held {
            check::at_most(
                "the number of words of the rules' scratch memory",
                self.used as u64,
                most,
            )?;
            // Doubling keeps the cost low when tensors are added one by one.
            let len = self.used.max((2 * held).min(most as usize));
            self.words = Some(Buffer::zeroed(device, DType::U32, len)?);
        }
        let rooms = self.counts.iter().map(|(kind, &count)| kind.room(count, device.limits()));
        let room = rooms.fold(self.room, WorkRoom::max);
        if room != self.room {
            device.check_room(2 * room.matrices as u64 + 4 * room.squares as u64)?;
            let matrix = || Buffer::zeroed(device, DType::U32, room.matrices / 4);
            let square = || Buffer::zeroed(device, DType::U32, room.squares / 4);
            let squares = [square()?, square()?, square()?, square()?];
            (self.work, self.room) =
                (Some(WorkMemory { matrices: [matrix()?, matrix()?], squares }), room);
        }
        Ok(())
    }

    pub fn buffers(&self) -> impl Iterator<Item = &Buffer> {
        let work = self.work.iter().flat_map(|work| work.matrices.iter().chain(&work.squares));
        work.chain(&self.words)
    }
}
