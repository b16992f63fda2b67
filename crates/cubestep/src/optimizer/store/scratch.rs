//! The memory that rules need within a step, and that holds nothing between steps. It is allocated as tensors are
//! added, so a step allocates none.

use std::collections::HashMap;

use cubestep_kernels::step::survey;
use cubestep_kernels::tile::lines;
use cubestep_kernels::tile::walk::TILE;

use crate::check;
use crate::checkpoint::TensorSchema;
use crate::dtype::DType;
use crate::error::Checked;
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
        kind.into_iter().for_each(|kind| *self.counts.entry(kind).or_default() += 1);

        // A part that begins off a vector boundary may have one more tile.
        let (sums, lines) =
            (self.used / 4, self.used.saturating_add(survey::scratch_words(len / TILE + 2)));
        let has_lines = len > 0 && tensor.specs.iter().any(|spec| spec.extent == Extent::Row);
        let of_lines =
            if has_lines { lines::scratch_words(len / (rows * columns), rows, columns) } else { 0 };
        self.used = lines.saturating_add(of_lines.next_multiple_of(4));
        Some(SurveyPlace { rows, columns, sums, lines, kind })
    }

    /// Allocates whatever has become too small.
    pub fn allocate(&mut self, device: &Device) -> Checked {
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
