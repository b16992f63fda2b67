//! Saves an optimizer's checkpoints.

use std::collections::BTreeMap;
use std::path::Path;

use cubestep_kernels::control::verdict;

use super::Optimizer;
use super::parameter::{Holder, Tensor};
use crate::checkpoint::{
    self, Array, GroupRecord, LossScaleRecord, MASTER, Manifest, TensorRecord, WEIGHTS,
};
use crate::error::{Checked, Result, named};
use crate::{Buffer, ShareSet};

impl Optimizer {
    /// Waits for the device, and saves the state, the groups, a dynamic loss scale, the owned and the
    /// master weights, and `metadata` in one safetensors file. A save that fails or is killed leaves what
    /// was at `path`.
    pub fn save(&self, path: impl AsRef<Path>, metadata: &BTreeMap<String, String>) -> Result<()> {
        named("save", || self.write_file(path.as_ref(), None, metadata))
    }

    /// Saves a shard as share number `share` of `set`. The set will load with the metadata of share 0.
    pub fn save_share(
        &self,
        set: &ShareSet,
        share: usize,
        metadata: &BTreeMap<String, String>,
    ) -> Result<()> {
        named("save_share", || {
            let (path, label) = set.prepare(share)?;
            self.write_file(&path, Some(label), metadata)
        })
    }

    fn write_file(
        &self,
        path: &Path,
        label: Option<String>,
        metadata: &BTreeMap<String, String>,
    ) -> Checked {
        let counts = self.banks.iter().map(|bank| bank.steps.to_vec::<u32>());
        let counts = counts.collect::<Checked<Vec<_>>>()?;
        let steps = self.tensors.iter().map(|tensor| {
            let part = &self.parts_of(tensor)[0];
            (&*tensor.name, counts[part.bank][part.seat.index])
        });
        let arrays = self.saved_arrays().map(|(tensor, array)| Array {
            tensor: &tensor.name,
            name: array,
            len: tensor.range.len(),
            row: 1,
            read: Box::new(|range| {
                let start = tensor.range.start;
                self.read_array(tensor, array, start + range.start..start + range.end)
            }),
        });
        checkpoint::save(path, label, &self.manifest()?, steps, arrays, metadata)
    }

    fn saved_arrays(&self) -> impl Iterator<Item = (&Tensor, &'static str)> {
        self.tensors.iter().flat_map(|tensor| {
            let weights = match tensor.holder {
                Holder::Optimizer => Some(WEIGHTS),
                _ => tensor.encoding.master.then_some(MASTER),
            };
            let state = self.groups[tensor.group].state.iter().copied();
            state.chain(weights).map(move |array| (tensor, array))
        })
    }

    pub(super) fn clean_steps(&self) -> Buffer {
        self.outcome.view(verdict::CLEAN_STEPS..verdict::CLEAN_STEPS + 1)
    }

    pub(super) fn tensor_records(&self) -> Vec<TensorRecord> {
        let record = |tensor: &Tensor| TensorRecord {
            name: tensor.name.to_string(),
            group: self.groups[tensor.group].name.clone(),
            start: tensor.range.start,
            total: tensor.total,
        };
        self.tensors.iter().map(record).collect()
    }

    fn manifest(&self) -> Checked<Manifest> {
        let groups = self.groups.iter().map(|group| {
            Ok(GroupRecord {
                name: group.name.clone(),
                rule: group.rule.into(),
                settings: group.to_json()?,
            })
        });
        let loss_scale = self.options.growth_interval().map(|_| -> Checked<_> {
            Ok(LossScaleRecord {
                scale: self.loss_scale.to_vec()?[0],
                clean_steps: self.clean_steps().to_vec::<f32>()?[0] as u32,
            })
        });
        Ok(Manifest {
            groups: groups.collect::<Checked<_>>()?,
            tensors: self.tensor_records(),
            loss_scale: loss_scale.transpose()?,
        })
    }
}
