//! Loads an optimizer from one checkpoint, or from the shares of one.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;

use cubestep_kernels::control::{MAX_LOSS_SCALE, MIN_LOSS_SCALE};

use super::Optimizer;
use super::group::Group;
use super::parameter::{Holder, Tensor};
use crate::checkpoint::{self, LossScaleRecord, MASTER, Reader, WEIGHTS};
use crate::error::{Checked, ErrorKind, Result, named};
use crate::plan::overlap;
use crate::{check, ops};

/// What every share of a checkpoint has, and must agree on.
struct Common {
    groups: Vec<Group>,
    steps: Vec<u32>,
    loss_scale: Option<LossScaleRecord>,
    metadata: BTreeMap<String, String>,
}

/// What one file has of one array.
struct Piece {
    tensor: usize,
    array: &'static str,
    /// The first element of the file's entry.
    start: usize,
    /// The elements of it that the optimizer holds.
    ours: Range<usize>,
}

/// A checkpoint that has been checked.
struct Survey<'a> {
    common: Common,
    /// Of each file.
    pieces: Vec<Vec<Piece>>,
    /// The tensors that it has no weights of.
    lacking_master: Vec<&'a Tensor>,
}

impl Optimizer {
    /// Restores what [`save`](Self::save) wrote, or a folder with a [`ShareSet`](crate::ShareSet), and
    /// returns its metadata.
    ///
    /// The optimizer must have the same tensors and groups, in any order and in any
    /// [`Precision`](crate::Precision). A shard takes its own elements, which the checkpoint must have.
    /// The groups take the checkpoint's settings. All is checked first, and what does not fit changes
    /// nothing.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<BTreeMap<String, String>> {
        named("load", || {
            let files = checkpoint::files(path.as_ref())?;
            let Survey { common, pieces, lacking_master } = self.survey(files.clone())?;
            for (file, pieces) in files.zip(&pieces) {
                self.copy_pieces(&mut file?, pieces)?;
            }
            // The next step then takes them from the weights.
            let parts = lacking_master.iter().flat_map(|&tensor| self.parts_of(tensor));
            for master in parts.filter_map(|part| self.master_of(part)) {
                ops::fill(&master, 0.0f32)?;
            }
            for (tensor, step) in self.tensors.iter().zip(common.steps) {
                self.write_step_count(tensor, step)?;
            }
            if let Some(LossScaleRecord { scale, clean_steps }) = common.loss_scale {
                self.loss_scale.copy_from(&[scale])?;
                self.clean_steps().copy_from(&[clean_steps as f32])?;
            }
            self.groups = common.groups;
            (self.inputs_are_current, self.has_verdict, self.measured) = (false, false, None);
            Ok(common.metadata)
        })
    }

    /// Makes the checks of [`load`](Self::load) alone, so that shards can load all or none.
    pub fn check_load(&self, path: impl AsRef<Path>) -> Result<()> {
        named("load", || self.survey(checkpoint::files(path.as_ref())?).map(drop))
    }

    fn survey(&self, files: impl Iterator<Item = Checked<Reader>>) -> Checked<Survey<'_>> {
        let (mut common, mut pieces) = (None, Vec::new());
        for file in files {
            let mut file = file?;
            let groups = self.groups_in(&file)?;
            pieces.push(self.pieces_in(&file)?);
            let own = self.common_in(&mut file, groups)?;
            if let Some(first) = &common {
                self.check_agreement(&file, &own, first)?;
            }
            common.get_or_insert(own);
        }
        let lacking_master = self.check_coverage(pieces.iter().flatten())?;
        Ok(Survey { common: check::present("a share", common)?, pieces, lacking_master })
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

    /// The arrays that a file has for a tensor. It may have master weights that we lack, or lack ours.
    fn arrays_in(&self, file: &Reader, tensor: &Tensor) -> impl Iterator<Item = &'static str> {
        let weights = match tensor.holder {
            Holder::Optimizer => Some(WEIGHTS),
            _ => file.len(&tensor.name, MASTER).map(|_| MASTER),
        };
        self.groups[tensor.group].state.iter().copied().chain(weights)
    }

    fn pieces_in(&self, file: &Reader) -> Checked<Vec<Piece>> {
        let starts = file.expect_tensors(&self.tensor_records())?;
        let (mut entries, mut pieces) = (Vec::new(), Vec::new());
        for (index, (tensor, start)) in self.tensors.iter().zip(starts).enumerate() {
            for array in self.arrays_in(file, tensor) {
                let len = file.len(&tensor.name, array).unwrap_or(0);
                let name = format_args!("the file's {array} of {:?}", tensor.name);
                let held = check::range(name, start..start.saturating_add(len), 0..tensor.total)?;
                entries.push((&*tensor.name, array, len));
                let ours = overlap(&held, &tensor.range);
                pieces.extend((!ours.is_empty()).then_some(Piece {
                    tensor: index,
                    array,
                    start,
                    ours,
                }));
            }
        }
        file.expect_arrays(entries.into_iter())?;
        Ok(pieces)
    }

    fn common_in(&self, file: &mut Reader, groups: Vec<Group>) -> Checked<Common> {
        let steps = self.tensors.iter().map(|tensor| file.step(&tensor.name));
        let steps = steps.collect::<Checked<_>>()?;
        // A loss scale is loaded only if both it and ours are dynamic.
        let loss_scale = self.options.growth_interval().and(file.manifest().loss_scale);
        if let Some(LossScaleRecord { scale, .. }) = loss_scale {
            let in_range = (MIN_LOSS_SCALE..=MAX_LOSS_SCALE).contains(&scale);
            check::setting(
                "the file's loss scale",
                scale.into(),
                in_range,
                "within 2^-24 and 2^24",
            )?;
        }
        Ok(Common { groups, steps, loss_scale, metadata: file.user_metadata() })
    }

    fn check_agreement(&self, file: &Reader, own: &Common, first: &Common) -> Checked {
        let name = |what: String| format!("in {:?}, unlike the first share, {what}", file.path());
        for ((tensor, own), first) in self.tensors.iter().zip(&own.steps).zip(&first.steps) {
            if own != first {
                check::same(name(format!("the step count of {:?}", tensor.name)), own, first)?;
            }
        }
        for (own, first) in own.groups.iter().zip(&first.groups) {
            let what = name(format!("group {:?}", own.name));
            check::same(what, own.to_json()?.to_string(), first.to_json()?.to_string())?;
        }
        check::same(name("the loss scale".into()), own.loss_scale, first.loss_scale)
    }

    /// Each array's pieces cover our elements once. It returns the tensors that have none of a master.
    fn check_coverage<'a>(&self, pieces: impl Iterator<Item = &'a Piece>) -> Checked<Vec<&Tensor>> {
        let mut found = HashMap::<_, Vec<_>>::new();
        for piece in pieces {
            found.entry((piece.tensor, piece.array)).or_default().push(piece.ours.clone());
        }
        let mut lacking_master = Vec::new();
        for (index, tensor) in self.tensors.iter().enumerate() {
            let weights = match tensor.holder {
                Holder::Optimizer => Some(WEIGHTS),
                _ => found.contains_key(&(index, MASTER)).then_some(MASTER),
            };
            lacking_master.extend(weights.is_none().then_some(tensor));
            for array in self.groups[tensor.group].state.iter().copied().chain(weights) {
                let mut ranges = found.remove(&(index, array)).unwrap_or_default();
                ranges.sort_by_key(|range| range.start);
                let mut next = tensor.range.start;
                for range in ranges.into_iter().chain(std::iter::once(tensor.range.end..0)) {
                    let name = |at| {
                        format!("element {at} of the checkpoint's {array} of {:?}", tensor.name)
                    };
                    if range.start > next {
                        return Err(ErrorKind::Missing { name: name(next) });
                    } else if range.start < next {
                        return Err(ErrorKind::Duplicate { name: name(range.start) });
                    }
                    next = range.end;
                }
            }
        }
        Ok(lacking_master)
    }

    fn copy_pieces(&self, file: &mut Reader, pieces: &[Piece]) -> Checked {
        for Piece { tensor, array, start, ours } in pieces {
            let tensor = &self.tensors[*tensor];
            if *array == MASTER && tensor.holder == Holder::Caller && !tensor.encoding.master {
                continue;
            }
            file.read(
                &tensor.name,
                array,
                ours.start - start..ours.end - start,
                1,
                |first, values| {
                    self.write_array(tensor, array, start + first, values)?;
                    // Or the copies that wait for the device would pile up on the host.
                    self.device.wait_for([])
                },
            )?;
        }
        Ok(())
    }
}
