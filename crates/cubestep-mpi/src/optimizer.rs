//! One rank's optimizer.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;

use cubestep::checkpoint::Loaded;
use cubestep::{
    Buffer, Checkpoint, DType, ErrorKind, GradientSlab, LoadOptions, Measurement, Report, Rule,
    SaveOptions, ShareSet,
};
use mpi::collective::SystemOperation;

use crate::error::Result;
use crate::exchange::Exchange;

/// One rank's share of an optimizer, from [`Config::init`](crate::Config::init).
///
/// [`step`](Self::step), [`save`](Self::save) and [`load`](Self::load) are collective: all ranks must call them in
/// the same order, and with the same settings. Each call succeeds on all ranks, or fails on all ranks.
pub struct Optimizer {
    exchange: Exchange,
    /// The optimizer that owns this rank's shard of every tensor, which may be empty.
    local: cubestep::Optimizer,
    /// The mean gradient of each shard.
    slab: GradientSlab,
    /// The caller's whole tensors.
    weights: Vec<Buffer>,
}

impl Optimizer {
    pub(crate) fn new(
        exchange: Exchange,
        local: cubestep::Optimizer,
        slab: GradientSlab,
        weights: Vec<Buffer>,
    ) -> Result<Self> {
        let optimizer = Self { exchange, local, slab, weights };
        optimizer.gather().map(|()| optimizer)
    }

    /// Takes a step on the mean of the ranks' gradients. Afterwards, all ranks have the same bits in their weights.
    ///
    /// `grads` has a `&Buffer`, or an `Option` of one, for each tensor in order. A gradient that only some ranks
    /// have counts as zeros on the other ranks. A tensor with no gradient on any rank is untouched. The report
    /// covers the whole model. A bad argument changes nothing. If a device fails within the step, load a
    /// checkpoint.
    pub fn step<'a>(
        &mut self,
        grads: impl IntoIterator<Item = impl Into<Option<&'a Buffer>>>,
    ) -> Result<Report> {
        let grads: Vec<_> =
            grads.into_iter().take(2 * self.weights.len() + 1).map(Into::into).collect();
        self.begin("step", self.check(&grads))?;
        let ranks = &self.exchange.ranks;
        let given: Vec<u8> = grads.iter().map(|grad| grad.is_some().into()).collect();
        let given = ranks.reduce(&given, SystemOperation::max());
        let shards = self.slab.views().iter().zip(&given);
        let shards: Vec<_> = shards.map(|(shard, &given)| (given != 0).then_some(shard)).collect();

        let scattered = self.exchange.reduce_scatter(&grads, self.slab.views());
        let own = scattered.and_then(|()| Ok(self.local.measure(shards.iter().copied())?));
        let total = Measurement(ranks.sum_in_order(ranks.all_succeed(own)?.0));
        let applied = self.local.apply(shards, total).and_then(|()| self.local.report());
        let report = self.whole_report(ranks.all_succeed(applied.map_err(Into::into))?);
        if !report.skipped {
            self.gather()?;
        }
        Ok(report)
    }

    fn check(&self, grads: &[Option<&Buffer>]) -> Result {
        let length = |name: String, len, other: &str, expected| match len == expected {
            true => Ok(()),
            false => Err(ErrorKind::Length { name, len, other: other.into(), expected }),
        };
        length(
            "the list of gradients".into(),
            grads.len(),
            "the list of tensors",
            self.weights.len(),
        )?;
        for ((grad, weights), part) in grads.iter().zip(&self.weights).zip(self.local.parts()) {
            let (Some(grad), name) = (grad, format!("the gradient of {:?}", part.name())) else {
                continue;
            };
            if grad.dtype() == DType::U32 {
                return Err(ErrorKind::ElementType {
                    name,
                    found: DType::U32,
                    expected: DType::F32,
                }
                .into());
            }
            length(name, grad.len(), "its weights", weights.len())?;
        }
        Ok(())
    }

    /// Checks that all ranks are making `call` with the same settings, and that `checked` is `Ok` on every rank.
    fn begin<T>(&self, call: &str, checked: Result<T>) -> Result<T> {
        let ranks = &self.exchange.ranks;
        let (value, settings) =
            ranks.all_succeed(checked.and_then(|value| Ok((value, self.local.describe()?))))?;
        ranks.all_agree(&[vec![format!("a call of {call}")], settings].concat()).map(|()| value)
    }

    fn gather(&self) -> Result {
        let shards: Vec<_> = self.local.parts().iter().map(|part| part.weights().clone()).collect();
        self.exchange.all_gather(&shards, &self.weights)
    }

    /// `report`, with the norms of whole tensors in place of those of our shards.
    fn whole_report(&self, mut report: Report) -> Report {
        let names = || self.local.parts().iter().map(|part| part.name());
        let norms = names().map(|name| report.tensor_norms.get(name).copied().unwrap_or(0.0));
        let squares: Vec<_> = norms.map(|norm| f64::from(norm).powi(2)).collect();
        let bad: std::collections::HashSet<_> =
            std::mem::take(&mut report.nonfinite).into_iter().collect();
        let bad: Vec<u8> = names().map(|name| bad.contains(name).into()).collect();
        let ranks = &self.exchange.ranks;
        let squares = ranks.reduce(&squares, SystemOperation::sum());
        for ((name, squares), bad) in
            names().zip(squares).zip(ranks.reduce(&bad, SystemOperation::max()))
        {
            report.tensor_norms.entry(name.into()).and_modify(|norm| *norm = squares.sqrt() as f32);
            report.nonfinite.extend((bad != 0).then(|| name.into()));
        }
        report
    }

    /// Saves each rank's share of the state and the weights in `folder`, which all ranks must see, with the
    /// `metadata` of rank 0. A save that fails or is killed leaves the folder loading as it did before.
    pub fn save(&self, folder: impl AsRef<Path>, metadata: &BTreeMap<String, String>) -> Result {
        self.save_with(folder, &metadata.clone().into())
    }

    /// [`save`](Self::save), with options such as the compact form.
    pub fn save_with(&self, folder: impl AsRef<Path>, options: &SaveOptions) -> Result {
        self.begin("save", Ok(()))?;
        let ranks = &self.exchange.ranks;
        let id = ranks.value_of(0, RandomState::new().hash_one(()));
        let set = ShareSet::new(folder.as_ref(), id, ranks.count());
        ranks.all_succeed(
            self.local.save_share_with(&set, ranks.own(), options).map_err(Into::into),
        )?;
        let committed = if ranks.own() == 0 { set.commit() } else { Ok(()) };
        ranks.all_succeed(committed.map_err(Into::into))
    }

    /// Loads the state and the weights from a folder that any number of ranks saved, or from the file of a plain
    /// optimizer that owned its weights. It returns the metadata. A checkpoint that does not fit changes nothing.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<BTreeMap<String, String>> {
        Ok(self.restore(path, &LoadOptions::new())?.metadata)
    }

    /// [`load`](Self::load), with options that must be the same on all ranks. It is an error if the ranks open
    /// different saves, as they can while another process saves to `path`.
    pub fn restore(&mut self, path: impl AsRef<Path>, options: &LoadOptions) -> Result<Loaded> {
        let ranks = &self.exchange.ranks;
        let checked = Checkpoint::open(path).and_then(|mut checkpoint| {
            let found = self.local.check_restore(&mut checkpoint, options)?;
            Ok((checkpoint, found))
        });
        let (mut checkpoint, found) = self.begin("load", checked.map_err(Into::into))?;
        ranks.all_agree(&[
            format!("the checkpoint with fingerprint {:08x}", checkpoint.fingerprint()),
            format!("{options:?}"),
            format!("the missing tensors {:?}", found.missing),
        ])?;
        let loaded =
            ranks.all_succeed(self.local.restore(&mut checkpoint, options).map_err(Into::into))?;
        self.gather().map(|()| loaded)
    }

    /// Gives every rank the averages in place of the weights, as [`cubestep::Optimizer::swap_in_average`] does. This
    /// call is collective.
    pub fn swap_in_average(&mut self) -> Result {
        self.swap("swap_in_average", cubestep::Optimizer::swap_in_average)
    }

    /// Gives every rank the weights back, with the same bits. This call is collective.
    pub fn swap_out_average(&mut self) -> Result {
        self.swap("swap_out_average", cubestep::Optimizer::swap_out_average)
    }

    fn swap(
        &mut self,
        call: &str,
        swap: fn(&mut cubestep::Optimizer) -> cubestep::Result<()>,
    ) -> Result {
        self.begin(call, Ok(()))?;
        self.exchange.ranks.all_succeed(swap(&mut self.local).map_err(Into::into))?;
        self.gather()
    }

    /// The optimizer of this rank's share. Use it to read the state, the footprint, the groups or the loss scale.
    pub fn local(&self) -> &cubestep::Optimizer {
        &self.local
    }

    /// Sets a group's learning rate. Every rank must set the same rate before the next step.
    pub fn set_lr(&mut self, group: &str, lr: f64) -> Result {
        Ok(self.local.set_lr(group, lr)?)
    }

    /// Replaces a group's settings. Every rank must give the same settings before the next step.
    pub fn set_group(&mut self, name: &str, rule: impl Rule) -> Result {
        Ok(self.local.set_group(name, rule)?)
    }

    /// Changes the decay of a group's average. Every rank must set the same decay before the next step.
    pub fn set_average(&mut self, group: &str, decay: f64) -> Result {
        Ok(self.local.set_average(group, decay)?)
    }

    /// Multiplies the mean gradient as it is read. Every rank must set the same scale before the next step.
    pub fn set_grad_scale(&mut self, grad_scale: f64) -> Result {
        Ok(self.local.set_grad_scale(grad_scale)?)
    }
}

impl std::fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Optimizer")
            .field("rank", &self.exchange.ranks.own())
            .field("local", &self.local)
            .finish_non_exhaustive()
    }
}
