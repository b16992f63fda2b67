//! The small buffers that steer a step. They live on the device, since a graph would freeze scalars.

use cubestep_kernels::step::layout::{control, decision};

use super::group_list::GroupList;
use super::options::Options;
use crate::dtype::DType;
use crate::error::Checked;
use crate::runtime::capture::UploadMark;
use crate::runtime::{Buffer, Device, Placement};

pub(in crate::optimizer) struct Controls {
    /// What the host sets: [`control`], and then the [values](GroupList::append_values) of the groups.
    pub values: Buffer,
    /// Whether `values` has the host's present settings.
    pub are_current: bool,
    uploaded: UploadMark,
    pub grad_scale: f32,
    /// Whether steps change nothing, as the warm-up runs of a graph must.
    is_held: bool,
    /// The last [`decision`].
    pub decision: Buffer,
    pub loss_scale: Buffer,
}

impl Controls {
    pub fn new(device: &Device, options: &Options) -> Checked<Self> {
        let loss_scale = options.get_loss_scale().map_or(1.0, |scale| scale.first());
        Ok(Self {
            values: Buffer::allocate(device, DType::F32, control::COUNT, Placement::Held)?,
            are_current: false,
            uploaded: UploadMark::default(),
            grad_scale: 1.0,
            is_held: false,
            decision: Buffer::upload(device, &[0u32; decision::COUNT], Placement::Held)?,
            loss_scale: Buffer::upload(device, &[loss_scale], Placement::Held)?,
        })
    }

    /// Makes room for `len` values.
    pub fn reserve(&mut self, len: usize) -> Checked {
        if len > self.values.len() {
            let (device, room) = (self.values.device(), len.next_power_of_two());
            self.values = Buffer::allocate(device, DType::F32, room, Placement::Held)?;
        }
        self.are_current = false;
        Ok(())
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
        let client = self.values.device().client();
        if self.are_current && !self.uploaded.is_void(client) {
            return Ok(());
        }
        let mut values = vec![0.0; control::COUNT];
        values[control::GRAD_SCALE] = self.grad_scale;
        values[control::MAX_NORM] = options.get_max_grad_norm().unwrap_or(f64::INFINITY) as f32;
        values[control::HOLD] = self.is_held.into();
        groups.append_values(&mut values)?;
        self.are_current = false;
        self.values.view(0..values.len()).copy_from(&values)?;
        (self.are_current, self.uploaded) = (true, UploadMark::now(client));
        Ok(())
    }
}
