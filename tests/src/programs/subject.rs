//! The optimizer under test, whole or in shards, with the caller's weights beside it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cubestep::{
    Buffer, Device, Optimizer, Options, Parameter, Part, Precision, SaveOptions, ShareSet,
};
use safetensors::SafeTensors;
use serde_json::Value;

use super::arena::{Arena, Item};
use super::model::{Group, Held, Holder, Member, Snapshot, Values};
use super::program::{Form, name};
use super::rules::{Moment, Needs};
use crate::compare::equal;

/// The name of group number `group`.
pub fn group_name(group: usize) -> String {
    if group == 0 { Optimizer::DEFAULT_GROUP.into() } else { format!("g{group}") }
}

/// The id of the tensor that `part` belongs to.
pub fn id_of(part: &Part) -> usize {
    part.name()[1..].parse().expect("each tensor is named for its id")
}

/// The shards of one optimizer, of which there may be only one.
pub struct Subject {
    pub device: Device,
    pub form: Form,
    pub shards: Vec<Optimizer>,
    /// The tensors of each call to `add`.
    pub batches: Vec<Vec<Member>>,
    /// The caller's weights of each batch.
    arenas: Vec<Arena>,
    /// A view of each of them, by its tensor's id.
    pub views: BTreeMap<usize, Buffer>,
}

fn is_callers(member: &&Member) -> bool {
    member.holder != Holder::Owned
}

impl Subject {
    /// An optimizer with no tensors.
    pub fn new(device: &Device, form: &Form, groups: &[Group]) -> Result<Self> {
        // The window is so small that it cuts tensors.
        let mut options = Options::new().host_window(400_000);
        options = form.max_grad_norm.map_or(options, |max| options.max_grad_norm(max));
        options = form.loss_scale.map_or(options, |scale| options.loss_scale(scale));
        options = if form.skip_nonfinite { options.skip_nonfinite() } else { options };
        let shards = (0..form.shards).map(|_| {
            let mut optimizer = groups[0].rule.optimizer(device, options)?;
            for (index, (group, format)) in groups.iter().zip(&form.formats).enumerate() {
                if index > 0 {
                    group.rule.add_group(&mut optimizer, &group_name(index))?;
                }
                let precision = Precision::new().moments(format.moments).rounding(format.rounding);
                let precision = if format.on_host { precision.on_host() } else { precision };
                optimizer
                    .set_precision(&group_name(index), precision.f32_below(format.f32_below))?;
                if let Some(decay) = format.average {
                    optimizer.set_average(&group_name(index), decay)?;
                }
            }
            Ok(optimizer)
        });
        Ok(Self {
            device: device.clone(),
            form: form.clone(),
            shards: shards.collect::<Result<_>>()?,
            batches: Vec::new(),
            arenas: Vec::new(),
            views: BTreeMap::new(),
        })
    }

    /// The tensors, in the order in which they were added.
    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.batches.iter().flatten()
    }

    /// Makes one call on each shard.
    pub fn each(&mut self, call: impl FnMut(&mut Optimizer) -> cubestep::Result<()>) -> Result<()> {
        Ok(self.shards.iter_mut().try_for_each(call)?)
    }

    pub fn add(&mut self, batch: Vec<Member>, values: &Values) -> Result<()> {
        let items = batch.iter().filter(is_callers).map(|Member { tensor, dtype, .. }| Item {
            values: &values[&tensor.id],
            dtype: *dtype,
            offset: tensor.offset,
            pool: 0,
        });
        let arena = Arena::new(&self.device, items)?;
        for (item, member) in batch.iter().filter(is_callers).enumerate() {
            self.views.insert(member.tensor.id, arena.view(item)?);
        }
        let groups: Vec<_> = (0..self.form.formats.len()).map(group_name).collect();
        for (shard, optimizer) in self.shards.iter_mut().enumerate() {
            let parameters = batch.iter().map(|member| {
                let Member { tensor, holder, dtype, needs, .. } = member;
                let name = name(tensor.id);
                let range = member.shard(shard, self.form.shards);
                let mut parameter = match holder {
                    Holder::Owned => Parameter::owned(&name, &values[&tensor.id][range.clone()]),
                    Holder::Adopted => {
                        Parameter::adopted(&name, &self.views[&tensor.id].slice(range.clone())?)
                    }
                    Holder::Lent => Parameter::lent(&name, range.len()),
                };
                if tensor.matrix.is_some() || *needs >= Needs::Shape {
                    parameter = parameter.shape(&tensor.shape());
                    parameter =
                        if tensor.is_stack() { parameter.stack() } else { parameter.filters() };
                }
                Ok(parameter
                    .dtype(*dtype)
                    .group(&groups[tensor.group])
                    .range_of(range.start, tensor.len))
            });
            optimizer.add(parameters.collect::<Result<Vec<_>>>()?)?;
        }
        self.batches.push(batch);
        self.arenas.push(arena);
        Ok(())
    }

    /// The buffers that hold a tensor's weights, in order, each with its elements.
    pub fn buffers(&self, id: usize) -> Vec<(Buffer, Range<usize>)> {
        if let Some(view) = self.views.get(&id) {
            return vec![(view.clone(), 0..view.len())];
        }
        let parts = self.shards.iter().flat_map(Optimizer::parts).filter(|part| id_of(part) == id);
        parts.map(|part| (part.weights().clone(), part.range())).collect()
    }

    /// Saves a file or a set of shares in `folder`, and returns the path to load. `id` is new each time.
    pub fn save(&self, folder: &Path, id: u64) -> Result<PathBuf> {
        let metadata = BTreeMap::from([("id".into(), id.to_string())]);
        if let [whole] = &self.shards[..] {
            let path = folder.join("whole.safetensors");
            whole.save(&path, &metadata)?;
            return Ok(path);
        }
        let path = folder.join("shares");
        let set = ShareSet::new(&path, id, self.shards.len());
        for (share, optimizer) in self.shards.iter().enumerate() {
            optimizer.save_share(&set, share, &metadata)?;
        }
        set.commit()?;
        Ok(path)
    }

    /// Reads everything. It is an error if a fence has fallen, or if the shards disagree.
    pub fn snapshot(&self) -> Result<Snapshot> {
        // Only a checkpoint shows an average as it is stored, with what it owes.
        let has_average = self.members().any(|member| member.has_average);
        let files = self.shards.iter().filter(|_| has_average);
        let files = files.map(|shard| shard.to_bytes(&SaveOptions::new()));
        self.snapshot_with(&files.collect::<Result<Vec<_>, _>>()?)
    }

    /// [`snapshot`](Self::snapshot), with the averages that the shards' checkpoints `files` have, if any.
    pub fn snapshot_with(&self, files: &[Vec<u8>]) -> Result<Snapshot> {
        let mut callers = Values::new();
        for (batch, arena) in self.batches.iter().zip(&self.arenas) {
            let ids = batch.iter().filter(is_callers).map(|member| member.tensor.id);
            callers.extend(ids.zip(arena.read()?));
        }
        let mut tensors = BTreeMap::new();
        for member in self.members() {
            let id = member.tensor.id;
            let mut held = self.read(member, callers.remove(&id)).with_context(|| name(id))?;
            for file in files.iter().filter(|_| member.has_average) {
                let (average, owed) = stored_average(file, &name(id))?;
                if !average.is_empty() {
                    held.owed = owed;
                }
                held.average.extend(average.into_iter().map(|x| (x.to_bits() != 0).then_some(x)));
            }
            tensors.insert(id, held);
        }
        let scales = self.shards.iter().map(|shard| Ok(shard.loss_scale().read::<f32>()?[0]));
        Ok(Snapshot { tensors, loss_scale: agreed("the loss scale", scales)? })
    }

    fn read(&self, member: &Member, callers: Option<Vec<f32>>) -> Result<Held> {
        let tensor = member.tensor;
        let name = name(member.tensor.id);
        // The count of a shard that has none of the elements does not matter.
        let shards = self.shards.iter().enumerate().filter_map(|(shard, optimizer)| {
            (tensor.len == 0 || !member.shard(shard, self.form.shards).is_empty())
                .then_some(optimizer)
        });
        let array = |array: &str| joined(shards.clone().map(|shard| shard.read(&name, array, ..)));
        let buffer = match callers {
            Some(buffer) => buffer,
            None => joined(self.buffers(tensor.id).iter().map(|(buffer, _)| buffer.read_f32()))?,
        };
        let (weights, master) = match (member.holder, member.has_master) {
            (Holder::Lent, false) => (buffer.clone(), None),
            (Holder::Lent, true) => {
                // Only a checkpoint shows the remainders of lent weights.
                let stored = |shard: &Optimizer| {
                    stored_array(&shard.to_bytes(&SaveOptions::new())?, &name, "master_weights")
                };
                let master = match member.is_split() {
                    true => shards.clone().map(stored).collect::<Result<Vec<_>>>()?.concat(),
                    false => array("master_weights")?,
                };
                (member.reconciled(&master, &buffer), Some(master))
            }
            (_, has_master) => {
                let weights = array("weights")?;
                (weights.clone(), has_master.then_some(weights))
            }
        };
        let state = member.arrays.iter().map(|&(own, moment)| {
            let copies = shards.clone().map(|shard| Ok(shard.read(&name, own, ..)?[0]));
            let is_copied = moment == Moment::OfTensor && tensor.len > 0;
            if is_copied { Ok(vec![agreed(own, copies)?]) } else { array(own) }
        });
        let state = state.collect::<Result<_>>()?;
        let counts = shards.clone().map(|shard| Ok(shard.step_count(&name)?));
        let steps = agreed("the step count", counts)?;
        Ok(Held {
            member: *member,
            buffer,
            weights,
            master,
            state,
            average: Vec::new(),
            owed: 0.0,
            steps,
        })
    }
}

fn stored_array(file: &[u8], tensor: &str, array: &str) -> Result<Vec<f32>> {
    let entries = SafeTensors::deserialize(file)?;
    Ok(bytemuck::pod_collect_to_vec(entries.tensor(&format!("{tensor}/{array}"))?.data()))
}

/// A tensor's average in a checkpoint, and the share that it owes for steps with no gradient.
fn stored_average(file: &[u8], tensor: &str) -> Result<(Vec<f32>, f64)> {
    let (_, header) = SafeTensors::read_metadata(file)?;
    let metadata = header.metadata().as_ref().context("there is no metadata")?;
    let manifest: Value = serde_json::from_str(&metadata["cubestep.manifest"])?;
    let mut records = manifest["tensors"].as_array().into_iter().flatten();
    let record = records.find(|record| record["name"] == tensor).context("there is no record")?;
    let number = |key: &str| record["average"][key].as_f64().context("the clock is not whole");
    let kept = (1.0 - number("owed")?) * (1.0 - number("rate")?).powf(number("idle_steps")?);
    Ok((stored_array(file, tensor, "average_weights")?, 1.0 - kept))
}

fn joined(pieces: impl Iterator<Item = cubestep::Result<Vec<f32>>>) -> Result<Vec<f32>> {
    Ok(pieces.collect::<Result<Vec<_>, _>>()?.concat())
}

/// The value that every shard has.
pub fn agreed<T: Copy + PartialEq + std::fmt::Debug>(
    what: &str,
    mut values: impl Iterator<Item = Result<T>>,
) -> Result<T> {
    let first = values.next().context("there is no shard")??;
    values.try_for_each(|value| equal(&format!("{what} of a later shard"), value?, first))?;
    Ok(first)
}
