//! Saving and loading an optimizer. The file format and the code that reads and writes it are in
//! [`crate::checkpoint`].

use std::collections::BTreeMap;
use std::io::{Seek, Write};
use std::path::Path;

use cubestep_kernels::step::layout::decision;

use super::settings::loaded_groups;
use super::store::Store;
use super::{LastStep, Optimizer};
use crate::check;
use crate::checkpoint::{
    Checkpoint, GroupRecord, LoadOptions, LoadPlan, Loaded, LossScaleRecord, SaveOptions, ShareSet,
    Snapshot,
};
use crate::error::{Checked, Result, named, named_async};
use crate::recipe::RateSource;
use crate::rules::Group;
use crate::runtime::{block, blocking};

/// A load that has passed every check.
struct CheckedLoad {
    plan: LoadPlan,
    groups: Vec<Group>,
    loss_scale: Option<LossScaleRecord>,
}

/// Whether gradients can be divided by `scale`.
fn is_usable(scale: f32) -> bool {
    scale > 0.0 && scale.is_normal()
}

impl Optimizer {
    /// Waits for the device, and saves the state, the groups, a dynamic loss scale, the owned and the master
    /// weights, and `metadata` in one safetensors file. A save that fails or is killed leaves the old file at
    /// `path` whole.
    pub fn save(&self, path: impl AsRef<Path>, metadata: &BTreeMap<String, String>) -> Result<()> {
        self.save_with(path, &metadata.clone().into())
    }

    /// [`save`](Self::save), with options such as the compact form.
    pub fn save_with(&self, path: impl AsRef<Path>, options: &SaveOptions) -> Result<()> {
        named("save", || block(self.snapshot())??.save(path.as_ref(), None, options))
    }

    /// Writes a checkpoint from the writer's position on, and leaves the writer at its end.
    pub fn save_to(&self, writer: impl Write + Seek, options: &SaveOptions) -> Result<()> {
        named("save", || block(self.snapshot())??.save_to(writer, options))
    }

    /// A checkpoint in memory. [`crate::checkpoint`] has an example.
    pub fn to_bytes(&self, options: &SaveOptions) -> Result<Vec<u8>> {
        blocking("save", self.to_bytes_async(options))
    }

    /// The [async form](crate#async) of [`to_bytes`](Self::to_bytes).
    pub async fn to_bytes_async(&self, options: &SaveOptions) -> Result<Vec<u8>> {
        named_async("save", async { self.snapshot().await?.into_bytes(options).await }).await
    }

    /// Saves a shard as share number `share` of `set`. The set will load with the metadata of share 0.
    pub fn save_share(
        &self,
        set: &ShareSet,
        share: usize,
        metadata: &BTreeMap<String, String>,
    ) -> Result<()> {
        self.save_share_with(set, share, &metadata.clone().into())
    }

    /// [`save_share`](Self::save_share), with options.
    pub fn save_share_with(
        &self,
        set: &ShareSet,
        share: usize,
        options: &SaveOptions,
    ) -> Result<()> {
        named("save_share", || {
            let (path, label) = set.prepare(share)?;
            block(self.snapshot())??.save(&path, Some(label), options)
        })
    }

    async fn snapshot(&self) -> Checked<Snapshot<'_, Store>> {
        self.check_can_step()?;
        self.check_no_sums()?;
        let has_one_rate = self.recipe.rate_source != RateSource::EachGroup;
        // Where each group has a rate apart, the rates themselves tell the ratios, unless they are 0.
        let saves_ratios = has_one_rate || self.learning_rate() == 0.0;
        let groups = self.groups.list.iter().map(|group| {
            Ok(GroupRecord {
                name: group.name.to_string(),
                rule: group.rule.into(),
                settings: group.to_json()?,
                lr_ratio: group
                    .lr_ratio
                    .filter(|_| saves_ratios && group.has_own_rate)
                    .map(|ratio| ratio * group.lr_factor),
                follows: has_one_rate && !group.has_own_rate,
            })
        });
        let groups = groups.collect::<Checked<_>>()?;
        let words = self.controls.decision.to_vec::<u32>().await?;
        let mut loss_scale = None;
        if let Some(dynamics) = self.options.dynamic_scale() {
            // The caller can write anything to the buffer. An unusable scale is saved as `init_scale`, as the next
            // step would reset it.
            let scale =
                Some(self.loss_scale().to_vec::<f32>().await?[0]).filter(|&scale| is_usable(scale));
            let scale = scale.unwrap_or(dynamics.init_scale as f32);
            loss_scale = Some(LossScaleRecord { scale, clean_steps: words[decision::CLEAN_STEPS] });
        }
        Ok(Snapshot {
            groups,
            tensors: self.store.tensors.as_slice().into(),
            steps: self.store.step_counts().await?,
            lr_factors: self
                .groups
                .rows_of_tensors
                .iter()
                .map(|&row| self.groups.rows[row].lr_factor)
                .collect(),
            clocks: self.store.clocks().await?,
            loss_scale,
            skipped_steps: words[decision::SKIPPED_STEPS],
            arrays: &self.store,
        })
    }

    /// Restores what [`save`](Self::save) wrote, or a folder with a [`ShareSet`], and returns its metadata.
    ///
    /// The optimizer must have the same tensors and groups, in any order and in any
    /// [`Precision`](crate::Precision). A shard takes its own elements, which the checkpoint must have.
    /// The groups take the checkpoint's settings.
    ///
    /// The checkpoint is read twice. The first pass only checks, so a checkpoint that does not fit or is damaged
    /// changes nothing. The second pass copies only bytes that the first has checked. If the second pass
    /// fails, the optimizer refuses to step and to save until another load has replaced that state.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<BTreeMap<String, String>> {
        let mut checkpoint = named("load", || Checkpoint::at(path.as_ref()))?;
        Ok(self.restore(&mut checkpoint, &LoadOptions::new())?.metadata)
    }

    /// [`load`](Self::load), from an open checkpoint and with options. [`crate::checkpoint`] has an example.
    pub fn restore(
        &mut self,
        checkpoint: &mut Checkpoint,
        options: &LoadOptions,
    ) -> Result<Loaded> {
        blocking("load", self.restore_async(checkpoint, options))
    }

    /// The [async form](crate#async) of [`restore`](Self::restore). A future that is dropped halfway counts
    /// as a load that failed in its second pass.
    pub async fn restore_async(
        &mut self,
        checkpoint: &mut Checkpoint<'_>,
        options: &LoadOptions,
    ) -> Result<Loaded> {
        named_async("load", async {
            let CheckedLoad { plan, groups, loss_scale } = self.check(checkpoint, options)?;
            self.store.unfinished.begin(&plan);
            plan.copy(checkpoint, &self.store, self.device()).await?;
            // A master copy or an average of zeros starts again from the weights at the next step.
            plan.restarts
                .iter()
                .try_for_each(|&(tensor, array)| self.store.reset(tensor, array))?;
            self.store.set_step_counts(&plan.steps).await?;
            for &(tensor, clock) in &plan.clocks {
                self.store.set_clock(tensor, clock)?;
            }
            // The sums are gradients of the weights from before the load.
            self.clear_sums()?;
            if let Some(LossScaleRecord { scale, clean_steps }) = loss_scale {
                self.loss_scale().copy_from(&[scale])?;
                self.controls
                    .decision_word(decision::CLEAN_STEPS)
                    .copy_from(&[clean_steps.min(u32::MAX - 1)])?;
            }
            self.controls
                .decision_word(decision::SKIPPED_STEPS)
                .copy_from(&[checkpoint.skipped_steps])?;
            self.replace_groups(groups.into_iter().enumerate());
            for (index, tensor) in self.store.tensors.iter_mut().enumerate() {
                let group = &self.groups.list[self.groups.row_of(index).group];
                if let Some(specs) = group.with_first_values(&tensor.specs) {
                    tensor.specs = specs;
                }
            }
            self.last = LastStep::Unmeasured;
            self.tell_callers_graph()?;
            self.store.unfinished.end(&plan);
            Ok(plan.loaded)
        })
        .await
    }

    /// Makes the checks of [`load`](Self::load) without loading, so that either all shards load or none does.
    pub fn check_load(&self, path: impl AsRef<Path>) -> Result<()> {
        named("load", || {
            self.check(&mut Checkpoint::at(path.as_ref())?, &LoadOptions::new()).map(drop)
        })
    }

    /// Makes the checks of [`restore`](Self::restore) without loading. A `restore` from the same open checkpoint
    /// skips the first pass, and fails if the file has changed meanwhile.
    pub fn check_restore(
        &self,
        checkpoint: &mut Checkpoint,
        options: &LoadOptions,
    ) -> Result<Loaded> {
        named("load", || Ok(self.check(checkpoint, options)?.plan.loaded))
    }

    fn check(&self, checkpoint: &mut Checkpoint, options: &LoadOptions) -> Checked<CheckedLoad> {
        self.check_not_swapped()?;
        self.check_no_callers_capture()?;
        let rules: Vec<_> =
            self.groups.list.iter().map(|group| (&*group.name, group.rule)).collect();
        let variants = self.groups.list.iter().filter(|group| group.variant.decay.is_some());
        let mut options = options.clone();
        options.variants = variants.map(|group| group.name.clone()).collect();
        let records = checkpoint.settings_for(&rules, &self.store.tensors, &options)?;
        for ratio in records.iter().flatten().filter_map(|record| record.lr_ratio) {
            check::limit("the file's ratio of rates", ratio)?;
        }
        let groups = loaded_groups(&self.groups.list, &records, checkpoint, &self.recipe)?;
        // A loss scale is loaded only if the checkpoint and the optimizer both have a dynamic scale.
        let loss_scale =
            self.options.dynamic_scale().map_or(Ok(None), |_| checkpoint.loss_scale())?;
        if let Some(LossScaleRecord { scale, .. }) = loss_scale {
            check::setting(
                "the file's loss scale",
                scale.into(),
                is_usable(scale),
                "positive and normal in f32",
            )?;
        }
        Ok(CheckedLoad {
            plan: LoadPlan::new(checkpoint, &rules, &self.store.tensors, &options)?,
            groups,
            loss_scale,
        })
    }
}
