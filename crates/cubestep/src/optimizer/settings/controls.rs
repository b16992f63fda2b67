//! The small buffers that steer a step. They live on the device, since a graph would freeze scalars.

use cubestep_kernels::step::layout::{control, decision};

use super::group_list::GroupList;
use crate::dtype::DType;
use crate::error::Checked;
use crate::ops::copy_weights;
use crate::recipe::Options;
use crate::runtime::capture::UploadMark;
use crate::runtime::{Buffer, Device, Placement, launch};

pub(in crate::optimizer) struct Controls {
    /// What the host sets: [`control`], and then the [values](GroupList::append_values) of the groups.
    pub values: Buffer,
    /// Whether `values` has the host's present settings.
    pub are_current: bool,
    uploaded: UploadMark,
    staging: Staging,
    pub grad_scale: f32,
    /// Whether steps change nothing, as the warm-up runs of a graph must.
    is_held: bool,
    /// Whether a graph of the caller's reads `values`. Its replays go past the optimizer, so each change
    /// of a setting must go to the device at once.
    pub are_captured: bool,
    /// The last [`decision`].
    pub decision: Buffer,
    pub loss_scale: Buffer,
}

/// The way by which settings reach the device while the caller captures a graph.
///
/// An upload within a capture may become part of the graph, and then each replay would put back the
/// settings of the capture. So such an upload goes to `values` here, and a kernel copies it on unless
/// `mark` is set. The next upload outside the capture sets that mark.
struct Staging {
    values: Buffer,
    mark: Buffer,
    is_used: bool,
    /// The marks that graphs of earlier captures may still read.
    earlier_marks: Vec<Buffer>,
}

/// The two buffers that have room for all the settings.
pub(in crate::optimizer) struct Room([Buffer; 2]);

impl Room {
    fn new(device: &Device, len: usize) -> Checked<Self> {
        let allocate = || Buffer::zeroed(device, DType::F32, len);
        Ok(Self([allocate()?, allocate()?]))
    }
}

fn new_mark(device: &Device) -> Checked<Buffer> {
    Buffer::zeroed(device, DType::U32, 1)
}

impl Controls {
    pub fn new(device: &Device, options: &Options) -> Checked<Self> {
        let loss_scale = options.get_loss_scale().map_or(1.0, |scale| scale.first());
        let Room([values, staged]) = Room::new(device, control::COUNT)?;
        let mark = new_mark(device)?;
        Ok(Self {
            values,
            staging: Staging { values: staged, mark, is_used: false, earlier_marks: Vec::new() },
            are_current: false,
            uploaded: UploadMark::default(),
            grad_scale: 1.0,
            is_held: false,
            are_captured: false,
            decision: Buffer::upload(device, &[0u32; decision::COUNT], Placement::Held)?,
            loss_scale: Buffer::upload(device, &[loss_scale], Placement::Held)?,
        })
    }

    /// Room for `len` values, which may be the present buffers.
    pub fn room_for(&self, len: usize) -> Checked<Room> {
        if len <= self.values.len() {
            return Ok(Room([self.values.clone(), self.staging.values.clone()]));
        }
        Room::new(self.values.device(), len.next_power_of_two())
    }

    /// Takes the buffers from [`room_for`](Self::room_for), once the groups have grown.
    pub fn move_into(&mut self, room: Room) {
        Room([self.values, self.staging.values]) = room;
        self.are_current = false;
    }

    pub fn buffers(&self) -> [&Buffer; 5] {
        [&self.values, &self.staging.values, &self.staging.mark, &self.decision, &self.loss_scale]
    }

    /// Whether the caller is capturing a graph, other than through an adapter.
    pub fn is_in_callers_capture(&self) -> bool {
        !self.is_held && self.values.device().is_capturing()
    }

    pub fn hold(&mut self, is_held: bool) {
        self.are_current &= is_held == self.is_held;
        self.is_held = is_held;
    }

    /// One word of the decision.
    pub fn decision_word(&self, index: usize) -> Buffer {
        self.decision.view(index..index + 1)
    }

    /// Brings the device's copy of the settings up to date.
    pub fn upload(&mut self, options: &Options, groups: &GroupList) -> Checked {
        let capture = self.values.device().capture();
        if self.are_current && !self.uploaded.is_void(capture) {
            return Ok(());
        }
        let mut values = vec![0.0; control::COUNT];
        values[control::GRAD_SCALE] = self.grad_scale;
        values[control::MAX_NORM] = options.get_max_grad_norm().unwrap_or(f64::INFINITY) as f32;
        values[control::HOLD] = self.is_held.into();
        groups.append_values(&mut values)?;
        self.are_current = false;
        self.write(&values)?;
        self.are_current = true;
        self.uploaded = UploadMark(capture);
        Ok(())
    }

    fn write(&mut self, values: &[f32]) -> Checked {
        let target = self.values.view(0..values.len());
        if self.is_in_callers_capture() {
            let staged = self.staging.values.view(0..values.len());
            self.staging.is_used = true;
            staged.copy_from(values)?;
            // SAFETY: the two views have one length and one type, and allocations apart.
            let copy = unsafe { copy_weights(&target, &staged, Some(&self.staging.mark)) };
            return launch::run(target.device(), &[copy]);
        }
        if self.staging.is_used {
            let fresh = new_mark(target.device())?;
            self.staging.mark.copy_from(&[1u32])?;
            self.staging.earlier_marks.push(std::mem::replace(&mut self.staging.mark, fresh));
            self.staging.is_used = false;
        }
        target.copy_from(values)
    }
}
