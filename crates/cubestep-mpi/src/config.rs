//! The settings and tensors of a sharded optimizer. They are checked only in `init`, where all ranks learn of an
//! error.

use std::time::Duration;

use cubestep::{
    Buffer, DType, Device, ErrorKind, Groups, MAX_TENSORS, Muon, Options, OutputAxis, Parameter,
    Precision, Rounding, Rule, Sgd,
};
use mpi::traits::Communicator;

use crate::error::Result;
use crate::exchange::{Exchange, Host};
use crate::optimizer::Optimizer;
use crate::ranks::{Ranks, check_world};
use crate::shares::{Shares, Sharing};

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
    /// `weights` hold f32, f16 or bf16. Each step updates them in place.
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

    /// A group that does not exist, or a shape that does not fit, is refused when the tensor is added.
    fn sharing(&self, local: &cubestep::Optimizer) -> Sharing {
        let len = self.weights.len();
        if let (Ok(muon), Some([first, .., last])) =
            (local.group::<Muon>(&self.group), self.shape.as_deref())
        {
            let outputs = *if muon.output_axis == OutputAxis::Last { last } else { first };
            return Sharing::Matrix(len as u128 * outputs.min(len / outputs.max(1)) as u128);
        }
        if local.needs_whole_tensors(&self.group).unwrap_or(false) {
            Sharing::Whole
        } else {
            Sharing::Cut
        }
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

/// How gradients and weights travel between the ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Through the host and MPI, with gradients in f32. It works on every backend.
    #[default]
    Host,
    /// From GPU to GPU, by NCCL. It needs this crate's `nccl` feature, and a CUDA device.
    ///
    /// Gradients are reduced in this type. With f32, they may have any type. With f16 or bf16, which send half the
    /// bytes, they must have that type.
    Nccl(DType),
}

/// The rules and the options of an [`Optimizer`].
#[derive(Clone)]
pub struct Config {
    groups: Groups,
    options: Options,
    transport: Transport,
    bucket_len: Option<usize>,
    timeout: Option<Duration>,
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

    /// Chooses how gradients and weights travel. The default is through the host.
    #[must_use]
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    /// Sets the length of a *bucket*, which is the elements that are sent at a time: up to 2^28. The default is 2^22
    /// through the host, and 2^25 with NCCL.
    #[must_use]
    pub fn bucket_len(mut self, len: usize) -> Self {
        self.bucket_len = Some(len);
        self
    }

    /// Sets how long a rank waits for the others, before it returns [`Error::Timeout`](crate::Error::Timeout). Allow
    /// for the longest that one rank works alone, as when it evaluates or writes its share of a checkpoint. By default
    /// a rank waits for ever through the host, and for 30 minutes with NCCL.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    fn chosen_bucket_len(&self) -> usize {
        self.bucket_len.unwrap_or(if self.transport == Transport::Host { 1 << 22 } else { 1 << 25 })
    }

    fn chosen_timeout(&self) -> Option<Duration> {
        self.timeout.or((self.transport != Transport::Host).then_some(Duration::from_mins(30)))
    }

    /// Makes this rank's optimizer, and gives every rank the weights of rank 0.
    ///
    /// All ranks of `communicator` must make this call. If the ranks differ in their tensors, in the tensors' order
    /// or in any setting, or if one rank fails, every rank gets an error. Drop the optimizer before MPI's
    /// `Universe`.
    ///
    /// It is an error if the launcher has started more processes than MPI's world holds, as the
    /// `mpirun` of another MPI library does. `communicator` may be any part of the world.
    pub fn init(
        self,
        communicator: &impl Communicator,
        device: &Device,
        tensors: impl IntoIterator<Item = Tensor>,
    ) -> Result<Optimizer> {
        let ranks = Ranks::new(communicator, self.chosen_timeout())?;
        ranks.all_succeed(check_world())?;
        let tensors: Vec<_> = tensors.into_iter().take(MAX_TENSORS + 1).collect();
        let (mut local, mut lines) = ranks.all_succeed(self.checked(device, &tensors))?;
        lines.extend(tensors.iter().map(Tensor::describe));
        ranks.all_agree(&lines)?;

        let sharing: Vec<_> =
            tensors.iter().map(|tensor| (tensor.weights.len(), tensor.sharing(&local))).collect();
        let shares = Shares::new(&sharing, ranks.count());
        let shards =
            tensors.iter().enumerate().map(|(index, Tensor { name, group, shape, weights })| {
                let range = shares.range(ranks.own(), index);
                let shard = Parameter::adopted_and_saved(name, &weights.slice(range.clone())?);
                let shard = shard.range_of(range.start, weights.len()).group(group);
                Ok(shape.iter().fold(shard, |shard, shape| shard.shape(shape)))
            });
        let added =
            shards.collect::<cubestep::Result<Vec<_>>>().and_then(|shards| local.add(shards));
        ranks.all_succeed(added.map_err(Into::into))?;

        let weights: Vec<_> = tensors.into_iter().map(|tensor| tensor.weights).collect();
        let (lengths, bucket_len) =
            (weights.iter().map(Buffer::len).collect(), self.chosen_bucket_len());
        let exchange: Box<dyn Exchange> = match self.transport {
            #[cfg(feature = "nccl")]
            Transport::Nccl(dtype) => {
                let timeout = self.chosen_timeout().unwrap_or(Duration::MAX);
                Box::new(crate::exchange::Nccl::new(
                    &ranks, device, &shares, &weights, bucket_len, dtype, timeout,
                )?)
            }
            _ => {
                let means = ranks.all_succeed(local.gradient_slab().map_err(Into::into))?;
                Box::new(Host { shares, bucket_len, weights, means })
            }
        };
        ranks.all_succeed(exchange.broadcast(&ranks))?;
        Ok(Optimizer::new(ranks, exchange, local, lengths))
    }

    /// For cubestep's own adapters: makes the other ranks' [`init`](Self::init) fail, in place of ours.
    #[doc(hidden)]
    pub fn refuse_init(self, communicator: &impl Communicator, reason: String) {
        let refusal = Err::<(), _>(ErrorKind::Device { reason }.into());
        drop(
            Ranks::new(communicator, self.chosen_timeout())
                .and_then(|ranks| ranks.all_succeed(refusal)),
        );
    }

    /// An optimizer with no tensors yet, and its description. It is an error if a step could not write `tensors`.
    fn checked(
        &self,
        device: &Device,
        tensors: &[Tensor],
    ) -> Result<(cubestep::Optimizer, Vec<String>)> {
        match self.transport {
            Transport::Nccl(_) if !cfg!(feature = "nccl") => {
                return Err(crate::error::Error::Nccl(
                    "turn on the `nccl` feature of cubestep-mpi".into(),
                ));
            }
            Transport::Nccl(found @ DType::U32) => {
                return Err(ErrorKind::ElementType {
                    name: "the transport".into(),
                    found,
                    expected: DType::F32,
                }
                .into());
            }
            _ => {}
        }
        let bucket_len = self.chosen_bucket_len();
        if !(1..=MAX_BUCKET_LEN).contains(&bucket_len) {
            let (name, expected) = ("bucket_len".into(), format!("from 1 to {MAX_BUCKET_LEN}"));
            return Err(ErrorKind::Setting { name, value: bucket_len as f64, expected }.into());
        }
        // An optimizer with no state checks the tensors' names, types, device and overlaps, and holds next to
        // nothing.
        let stateless = Options::new().precision(Precision::new().rounding(Rounding::Stochastic));
        let whole = tensors.iter().map(|tensor| Parameter::adopted(&tensor.name, &tensor.weights));
        cubestep::Optimizer::new(device, Sgd::new(), stateless)?.add(whole)?;

        let local =
            cubestep::Optimizer::with_groups(device, &self.groups, self.options.skip_nonfinite())?;
        let mut lines = local.describe()?;
        lines.extend([
            format!("the transport {:?}", self.transport),
            format!("bucket_len {bucket_len}"),
        ]);
        Ok((local, lines))
    }
}

impl From<Groups> for Config {
    fn from(groups: Groups) -> Self {
        Self {
            groups,
            options: Options::new(),
            transport: Transport::Host,
            bucket_len: None,
            timeout: None,
        }
    }
}

impl std::fmt::Debug for Config {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Config").field("options", &self.options).finish_non_exhaustive()
    }
}
