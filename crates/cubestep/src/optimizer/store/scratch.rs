//! The memory that rules need within a step, and that holds nothing between steps. It is allocated as tensors are
//! added, so a step allocates none.

use std::sync::Arc;

use cubestep_kernels::matrix::program::MATRIX_BUFFERS;
use cubestep_kernels::step::survey;
use cubestep_kernels::tile::lines::LineKind;
use cubestep_kernels::tile::walk::TILE;

use super::slab::bound_arrays;
use crate::check;
use crate::dtype::DType;
use crate::error::Checked;
use crate::plan::batch::{TableSize, most_arrays};
use crate::plan::limits::Limits;
use crate::plan::lines;
use crate::plan::rounds::{Matrices, WorkPlan, WorkRoom};
use crate::plan::segment::SurveyPlace;
use crate::plan::stretch::{WindowPlan, WindowSize};
use crate::recipe::Options;
use crate::runtime::{Buffer, Device, Window};
use crate::step::{KernelsId, WorkMemory};
use crate::tensor::TensorSchema;
use crate::tensor::state::Extent;

/// Kernels index the scratch memory with 32 bits.
const MAX_WORDS: u64 = check::addressable((1 << 31) - 1);

#[derive(Clone, Default)]
pub(in crate::optimizer) struct Scratch {
    /// Each surveyed part's sums and lines. They take the first `used` words.
    pub words: Option<Buffer>,
    used: usize,
    pub work: WorkPlan,
    pub memory: Option<WorkMemory>,
    /// The size of the largest table. Each plan allocates its own table.
    pub table: TableSize,
    pub window_plan: WindowPlan,
    pub window: Option<Arc<Window>>,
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
    if arrays == 0 || kernels.iteration.is_some() || tensor.range.is_empty() {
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
        limits: &Limits,
        kernels: KernelsId,
        tensor: &TensorSchema,
        matrices: Option<&Matrices>,
        len: usize,
    ) -> Option<SurveyPlace> {
        kernels.has_survey.then_some(())?;
        let shape = tensor.shape.as_deref().unwrap_or_default();
        let matrices = matrices.filter(|_| len > 0);
        let (rows, columns) = match (matrices, shape) {
            (Some(own), _) if own.is_staged => (0, 0),
            (Some(own), _) => (own.rows, own.columns),
            (None, &[.., rows, columns]) => (rows, columns),
            (None, _) => (1, 0),
        };
        let matrices = matrices.map(|own| self.work.add(own, limits));

        let sums = self.used / 4;
        // A part that begins off a vector boundary may have one more tile.
        let lines = self.used.saturating_add(survey::scratch_words(len / TILE + 2));
        let line_kind = line_kind(tensor, kernels, (rows, columns), limits);
        let of_lines =
            line_kind.map_or(0, |own| own.scratch_words(len / (rows * columns), rows, columns));
        self.used = lines.saturating_add(of_lines.next_multiple_of(4));
        Some(SurveyPlace { rows, columns, sums, lines, matrices, line_kind })
    }

    /// The bytes that [`allocate`](Self::allocate) would take from nothing, and those of a step's plan.
    pub fn wanted_bytes(&self, limits: &Limits, options: &Options) -> Checked<u64> {
        let window = self.window_plan.size(options.get_host_window(), limits)?;
        let [table, sums] = self.table.bytes(limits);
        let work = self.work.wanted_room(limits).bytes();
        Ok(4 * self.used as u64 + work + window.map_or(0, WindowSize::bytes) + table + sums)
    }

    /// Checks that any step can be planned, and allocates whatever has become too small.
    pub fn allocate(&mut self, device: &Device, options: &Options) -> Checked {
        self.table.check(device.limits())?;
        let size = self.window_plan.size(options.get_host_window(), device.limits())?;
        if size != self.window.as_ref().map(|window| window.size) {
            self.window = size.map(|size| Window::new(device, size).map(Arc::new)).transpose()?;
        }
        let held = self.words.as_ref().map_or(0, Buffer::len);
        let most = MAX_WORDS.min(device.limits().capacity() as u64);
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
        let room = self.work.wanted_room(device.limits());
        if room != self.work.room {
            device.check_room(room.bytes())?;
            self.memory = Some(self.work_memory(device, room)?);
            self.work.room = room;
        }
        Ok(())
    }

    /// Work memory of `room`, with those of the present buffers that are large enough.
    pub(super) fn work_memory(&self, device: &Device, room: WorkRoom) -> Checked<WorkMemory> {
        let old = self.memory.as_ref();
        let buffer = |old: Option<&Buffer>, bytes: usize| match old {
            Some(old) if old.len() >= bytes / 4 => Ok(old.clone()),
            _ => Buffer::zeroed(device, DType::U32, bytes / 4),
        };
        let numbered = |number: usize| {
            let bytes = if number < MATRIX_BUFFERS { room.matrices } else { room.squares };
            buffer(old.map(|old| &old.buffers[number]), bytes)
        };
        Ok(WorkMemory {
            buffers: [
                numbered(0)?,
                numbered(1)?,
                numbered(2)?,
                numbered(3)?,
                numbered(4)?,
                numbered(5)?,
            ],
            stage: buffer(old.map(|old| &old.stage), room.stage)?,
            signals: buffer(old.map(|old| &old.signals), room.signal_bytes(device.limits()))?,
        })
    }

    pub fn buffers(&self) -> impl Iterator<Item = &Buffer> {
        let work = self.memory.iter();
        let work = work.flat_map(|work| work.buffers.iter().chain([&work.stage, &work.signals]));
        work.chain(&self.words).chain(self.window.iter().flat_map(|window| &window.buffers))
    }
}
