//! The small buffers that steer a step. They live on the device, since a graph would freeze scalars.

use cubestep_kernels::step::layout::{control, decision};

use super::group_list::GroupList;
use super::options::Options;
use crate::dtype::DType;
use crate::error::Checked;
use crate::runtime::capture::UploadMark;
use crate::runtime::{Buffer, Device, Placement};

pub(in crate::optimizer) struct Controls {
    /// What the host sets: [`control`], and then each group's values.
    pub values: Buffer,
    /// Whether `values` has the host's present settings.
    pub are_current: bool,
    uploaded: UploadMark,
    pub grad_scale: f32,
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
            decision: Buffer::upload(device, &[0u32; decision::COUNT], Placement::Held)?,
            loss_scale: Buffer::upload(device, &[loss_scale], Placement::Held)?,
        })
    }

    /// Makes room for `len` values.
    pub fn resize(&mut self, len: usize) -> Checked {
        self.values = Buffer::allocate(self.values.device(), DType::F32, len, Placement::Held)?;
        self.are_current = false;
        Ok(())
    }

    /// One word of the decision.
    pub fn decision_word(&self, index: usize) -> Buffer {
        self.decision.view(index..index + 1)
    }

    /// Brings the device's copy of the settings up to date. With `hold`, steps change nothing until the next
    /// upload.
    pub fn upload(&mut self, options: &Options, groups: &GroupList, hold: bool) -> Checked {
        let client = self.values.device().client();
        if self.are_current && !hold && !self.uploaded.is_void(client) {
            return Ok(());
        }
        let mut values = vec![0.0; control::COUNT];
        values[control::GRAD_SCALE] = self.grad_scale;
        values[control::MAX_NORM] = options.get_max_grad_norm().unwrap_or(f64::INFINITY) as f32;
        values[control::HOLD] = hold.into();
        values.extend(groups.list.iter().flat_map(|group| &group.values));
        self.are_current = false;
        self.values.copy_from(&values)?;
        (self.are_current, self.uploaded) = (!hold, UploadMark::now(client));
        Ok(())
    }
}
