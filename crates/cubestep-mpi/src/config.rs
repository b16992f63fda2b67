//! The settings and tensors of a sharded optimizer. They are checked only in `init`, where all ranks learn of an
//! error.

use cubestep::{
    Buffer, Device, ErrorKind, Groups, MAX_TENSORS, Options, Parameter, Precision, Rounding, Rule,
    Sgd,
};
use mpi::traits::Communicator;

use crate::Optimizer;
use crate::error::Result;
use crate::exchange::Exchange;
use crate::ranks::Ranks;
use crate::shares::Shares;

/// The most elements in a bucket, whose bytes MPI counts in an `int`.
const MAX_BUCKET_LEN: usize = 1 << 28;

/// A named tensor, of which every rank has all the weights.
#[derive(Clone, Debug)]
pub struct Tensor {
    name: String,
    group: String,
    shape: Option<Vec<usize>>,
    weights: Buffer,
}

impl Tensor {
    /// `weights` hold f32, f16 or bf16. Each step replaces them.
    pub fn new(name: &str, weights: &Buffer) -> Self {
        let group = cubestep::Optimizer::DEFAULT_GROUP.into();
        Self { name: name.into(), group, shape: None, weights: weights.clone() }
    }

    /// Puts the tensor in this group.
    #[must_use]
    pub fn group(mut self, group: &str) -> Self {
        self.group = group.into();
        self
    }

    /// Gives the tensor a shape, which checkpoints store and check. Muon and Adafactor need it.
    #[must_use]
    pub fn shape(mut self, shape: &[usize]) -> Self {
        self.shape = Some(shape.to_vec());
        self
    }

    fn describe(&self) -> String {
        let Self { name, group, shape, weights } = self;
        let shape = shape.as_ref().map_or(String::new(), |shape| format!(" with shape {shape:?}"));
        format!(
            "tensor {name:?} of {} {} in group {group:?}{shape}",
            weights.len(),
            weights.dtype()
        )
    }
}

/// The rules and the options of an [`Optimizer`].
#[derive(Clone)]
pub struct Config {
    groups: Groups,
    options: Options,
    bucket_len: usize,
}

impl Config {
    /// `rule` for the default group.
    pub fn new(rule: impl Rule) -> Self {
        Groups::new(rule).into()
    }

    /// Sets clipping, the loss scale and the precision. Skipping is always on.
    #[must_use]
    pub fn options(mut self, options: Options) -> Self {
        self.options = options;
        self
    }

    /// Adds a group.
    #[must_use]
    pub fn group(self, name: &str, rule: impl Rule) -> Self {
        Self { groups: self.groups.group(name, rule), ..self }
    }

    /// Gives a group that has been named above its own precision, in place of that in the options.
    #[must_use]
    pub fn precision(self, group: &str, precision: Precision) -> Self {
        Self { groups: self.groups.precision(group, precision), ..self }
    }

    /// Makes a group that has been named above keep an [average](cubestep::Optimizer::set_average) of its weights.
    #[must_use]
    pub fn average(self, group: &str, decay: f64) -> Self {
        Self { groups: self.groups.average(group, decay), ..self }
    }

    /// Sets the length of a *bucket*, which is the elements that pass through the host at a time: up to 2^28, and
    /// 2^22 by default.
    #[must_use]
    pub fn bucket_len(mut self, len: usize) -> Self {
        self.bucket_len = len;
        self
    }

    /// Makes this rank's optimizer, and gives every rank the weights of rank 0.
    ///
    /// All ranks of `communicator` must make this call. If the ranks differ in their tensors, in the tensors' order
    /// or in any setting, or if one rank fails, every rank gets an error. Drop the optimizer before MPI's
    /// `Universe`.
    pub fn init(
        self,
        communicator: &impl Communicator,
        device: &Device,
        tensors: impl IntoIterator<Item = Tensor>,
    ) -> Result<Optimizer> {
        let (ranks, bucket_len) = (Ranks::new(communicator), self.bucket_len);
        let tensors: Vec<_> = tensors.into_iter().take(MAX_TENSORS + 1).collect();
        let (mut local, mut lines) = ranks.all_succeed(self.checked(device, &tensors))?;
        lines.extend(tensors.iter().map(Tensor::describe));
        ranks.all_agree(&lines)?;

        // A group that does not exist is refused below.
        let stays_whole =
            |index: usize| local.needs_whole_tensors(&tensors[index].group).unwrap_or(false);
        let shares = Shares::new(
            tensors.iter().map(|tensor| tensor.weights.len()),
            stays_whole,
            ranks.count(),
        );
        let shards =
            tensors.iter().enumerate().map(|(index, Tensor { name, group, shape, weights })| {
                let range = shares.range(ranks.own(), index);
                let shard =
                    Parameter::zeros(name, range.len()).range_of(range.start, weights.len());
                let shard = shape.iter().fold(shard, |shard, shape| shard.shape(shape));
                shard.dtype(weights.dtype()).group(group)
            });
        let slab = local.add(shards).and_then(|()| local.gradient_slab());
        let slab = ranks.all_succeed(slab.map_err(Into::into))?;

        let exchange = Exchange { ranks, shares, bucket_len };
        let weights: Vec<_> = tensors.iter().map(|tensor| tensor.weights.clone()).collect();
        exchange.broadcast(&weights, |tensor, start, values| {
            Ok(local.write(&tensors[tensor].name, "weights", start, values)?)
        })?;
        Optimizer::new(exchange, local, slab, weights)
    }

    /// An optimizer with no tensors yet, and its description. It is an error if a step could not write `tensors`.
    fn checked(
        self,
        device: &Device,
        tensors: &[Tensor],
    ) -> Result<(cubestep::Optimizer, Vec<String>)> {
        if !(1..=MAX_BUCKET_LEN).contains(&self.bucket_len) {
            let (name, expected) = ("bucket_len".into(), format!("from 1 to {MAX_BUCKET_LEN}"));
            return Err(ErrorKind::Setting { name, value: self.bucket_len as f64, expected }.into());
        }
        // An optimizer with no state checks the tensors' names, types, device and overlaps, and holds next to
        // nothing.
        let stateless = Options::new().precision(Precision::new().rounding(Rounding::Stochastic));
        let whole = tensors.iter().map(|tensor| Parameter::adopted(&tensor.name, &tensor.weights));
        cubestep::Optimizer::new(device, Sgd::new(), stateless)?.add(whole)?;

        let local =
            cubestep::Optimizer::with_groups(device, &self.groups, self.options.skip_nonfinite())?;
        let mut lines = local.describe()?;
        lines.push(format!("bucket_len {}", self.bucket_len));
        Ok((local, lines))
    }
}

impl From<Groups> for Config {
    fn from(groups: Groups) -> Self {
        Self { groups, options: Options::new(), bucket_len: 1 << 22 }
    }
}

impl std::fmt::Debug for Config {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Config").field("options", &self.options).finish_non_exhaustive()
    }
}
