//! An optimizer's checkpoints.

use std::collections::BTreeMap;
use std::path::Path;

use cubestep_kernels::control::{MAX_LOSS_SCALE, MIN_LOSS_SCALE, verdict};

use super::Optimizer;
use super::group::Group;
use super::parameter::{Holder, Tensor};
use crate::check;
use crate::checkpoint::{
    self, Array, GroupRecord, LossScaleRecord, Manifest, Reader, TensorRecord, WEIGHTS,
};
use crate::error::{Checked, Result, named};

impl Optimizer {
    /// Waits for the device, and saves the state, the groups, a dynamic loss scale, the owned weights and
    /// `metadata` in one safetensors file. A save that fails or is killed leaves what was at `path`.
    pub fn save(&self, path: impl AsRef<Path>, metadata: &BTreeMap<String, String>) -> Result<()> {
        named("save", || {
            let counts = self.banks.iter().map(|bank| bank.steps.to_vec::<u32>());
            let counts = counts.collect::<Checked<Vec<_>>>()?;
            let steps = self.tensors.iter().map(|tensor| {
                let part = &self.parts()[tensor.parts.start];
                (&*tensor.name, counts[part.bank][part.index])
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
            checkpoint::save(path.as_ref(), &self.manifest()?, steps, arrays, metadata)
        })
    }

    /// Restores what [`save`](Self::save) wrote, and returns its metadata.
    ///
    /// The optimizer must have the same tensors and groups, in any order. The groups take the file's
    /// settings. The whole file is checked first, and one that does not fit changes nothing.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<BTreeMap<String, String>> {
        named("load", || {
            let mut file = Reader::open(path.as_ref())?;
            let groups = self.groups_in(&file)?;
            file.expect_tensors(&self.tensor_records())?;
            let arrays = self
                .saved_arrays()
                .map(|(tensor, array)| (&*tensor.name, array, tensor.range.len()));
            file.expect_arrays(arrays)?;
            let steps = self.tensors.iter().map(|tensor| file.step(&tensor.name));
            let steps = steps.collect::<Checked<Vec<_>>>()?;
            let loss_scale = self.loss_scale_in(&file)?;

            for (tensor, array) in self.saved_arrays() {
                file.read(&tensor.name, array, 1, |start, values| {
                    self.write_array(tensor, array, tensor.range.start + start, values)?;
                    // Or the copies that wait for the device would pile up on the host.
                    self.device.wait_for([])
                })?;
            }
            for (tensor, step) in self.tensors.iter().zip(steps) {
                self.write_step_count(tensor, step)?;
            }
            if let Some(LossScaleRecord { scale, clean_steps }) = loss_scale {
                self.loss_scale.copy_from(&[scale])?;
                self.clean_steps().copy_from(&[clean_steps as f32])?;
            }
            self.groups = groups;
            (self.inputs_are_current, self.has_verdict, self.measured) = (false, false, None);
            Ok(file.into_metadata())
        })
    }

    fn saved_arrays(&self) -> impl Iterator<Item = (&Tensor, &'static str)> {
        self.tensors.iter().flat_map(|tensor| {
            let state = self.groups[tensor.group].state.iter().copied();
            state
                .chain((tensor.holder == Holder::Optimizer).then_some(WEIGHTS))
                .map(move |array| (tensor, array))
        })
    }

    fn clean_steps(&self) -> crate::Buffer {
        self.outcome.view(verdict::CLEAN_STEPS..verdict::CLEAN_STEPS + 1)
    }

    fn tensor_records(&self) -> Vec<TensorRecord> {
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

    /// Our groups, with the file's settings.
    fn groups_in(&self, file: &Reader) -> Checked<Vec<Group>> {
        let ours = self.groups.iter().map(|group| (&*group.name, group.rule));
        let groups = self.groups.iter().zip(file.settings_of(ours)?);
        groups
            .map(|(group, json)| {
                group.with_json(json).map_err(|error| file.bad_settings(&group.name, &error))?
            })
            .collect()
    }

    /// The file's loss scale, if both it and ours are dynamic.
    fn loss_scale_in(&self, file: &Reader) -> Checked<Option<LossScaleRecord>> {
        let (Some(record), Some(_)) = (file.manifest().loss_scale, self.options.growth_interval())
        else {
            return Ok(None);
        };
        let in_range = (MIN_LOSS_SCALE..=MAX_LOSS_SCALE).contains(&record.scale);
        check::setting(
            "the file's loss scale",
            record.scale.into(),
            in_range,
            "within 2^-24 and 2^24",
        )?;
        Ok(Some(record))
    }
}
