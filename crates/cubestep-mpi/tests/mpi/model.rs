//! The model that the tests train, sharded and in a plain optimizer.

use std::ops::Range;

use anyhow::Result;
use cubestep::{AdamW, Buffer, DType, Device, LossScale, Options, Parameter, Report};
use cubestep_mpi::mpi::traits::*;
use cubestep_mpi::{Config, Optimizer, Tensor};
use cubestep_tests::compare::{close, equal, same_bits};
use cubestep_tests::data::uniform;
use cubestep_tests::halves::rounded;
use cubestep_tests::oracle::widen;

use crate::Rank;

/// With 2 ranks or 3, a cut falls within a tensor.
pub const TENSORS: [(&str, usize, &str); 6] = [
    ("bias", 37, "vectors"),
    ("embedding", 30_001, "default"),
    ("empty", 0, "default"),
    ("gain", 1, "vectors"),
    ("head", 9000, "default"),
    ("norm", 768, "vectors"),
];

pub const RULE: AdamW = AdamW::new().lr(0.01).eps(1e-4).weight_decay(0.1);

pub type Grads = Vec<Option<Vec<f32>>>;

pub fn options() -> Options {
    Options::new().max_grad_norm(1.0).loss_scale(LossScale::Dynamic)
}

/// Its buckets are so small that a step takes several, whose edges fall within tensors.
pub fn config(rank: &Rank, options: Options) -> Config {
    Config::new(RULE)
        .transport(rank.transport)
        .options(options)
        .group("vectors", RULE.weight_decay(0.0))
        .bucket_len(17_001)
}

pub fn tensors(weights: &[Buffer]) -> Vec<Tensor> {
    TENSORS
        .iter()
        .zip(weights)
        .map(|((name, _, group), weights)| Tensor::new(name, weights).group(group))
        .collect()
}

fn random(seed: u64) -> impl Iterator<Item = Vec<f32>> {
    (10 * seed..).zip(TENSORS).map(|(seed, (_, len, _))| uniform(seed, len))
}

/// Each rank's are different. Those of rank 0 count.
pub fn first_weights(rank: &Rank, dtype: DType) -> Result<Vec<Buffer>> {
    let buffers =
        random(rank.own as u64).map(|values| Buffer::from_f32(&rank.device, dtype, &values));
    Ok(buffers.collect::<Result<_, _>>()?)
}

/// The gradients of one rank in one step, under the first loss scale.
pub fn grads(step: u64, rank: usize) -> Grads {
    let scaled = |values: Vec<f32>| Some(values.iter().map(|value| value * 65_536.0).collect());
    random(100 * (step + 1) + rank as u64).map(scaled).collect()
}

pub fn upload(device: &Device, grads: &Grads) -> Result<Vec<Option<Buffer>>> {
    let buffers = grads
        .iter()
        .map(|grad| grad.as_ref().map(|grad| Buffer::from_slice(device, grad)).transpose());
    Ok(buffers.collect::<Result<_, _>>()?)
}

pub fn plain(device: &Device, options: Options, dtype: DType) -> Result<cubestep::Optimizer> {
    let mut optimizer = cubestep::Optimizer::new(device, RULE, options)?;
    optimizer.add_group("vectors", RULE.weight_decay(0.0))?;
    let start: Vec<_> = random(0).map(|values| rounded(dtype, &values)).collect();
    optimizer.add(TENSORS.iter().zip(&start).map(|((name, _, group), values)| {
        Parameter::owned(name, values).dtype(dtype).group(group)
    }))?;
    Ok(optimizer)
}

/// Steps `plain` on the mean of the gradients of `ranks` ranks, which is formed in f64.
pub fn step_plain(
    plain: &mut cubestep::Optimizer,
    ranks: usize,
    of_rank: impl Fn(usize) -> Grads,
) -> Result<Report> {
    let all: Vec<_> = (0..ranks).map(of_rank).collect();
    let means = TENSORS.iter().enumerate().map(|(tensor, &(_, len, _))| {
        let given: Vec<_> = all.iter().filter_map(|grads| grads[tensor].as_ref()).collect();
        let mean =
            |i: usize| given.iter().map(|grad| f64::from(grad[i])).sum::<f64>() / ranks as f64;
        (!given.is_empty()).then(|| (0..len).map(|i| mean(i) as f32).collect())
    });
    plain.step(&upload(plain.device(), &means.collect())?)?;
    Ok(plain.report()?)
}

/// A sharded optimizer, and the plain one that it must match.
pub struct Pair<'a> {
    pub rank: &'a Rank,
    pub weights: Vec<Buffer>,
    pub sharded: Optimizer,
    pub plain: cubestep::Optimizer,
}

impl<'a> Pair<'a> {
    pub fn new(rank: &'a Rank, options: Options, dtype: DType) -> Result<Self> {
        Self::with(rank, config(rank, options), options, dtype)
    }

    /// `config` must have `options`.
    pub fn with(rank: &'a Rank, config: Config, options: Options, dtype: DType) -> Result<Self> {
        let weights = first_weights(rank, dtype)?;
        let sharded = config.init(&rank.world, &rank.device, tensors(&weights))?;
        Ok(Self {
            rank,
            weights,
            sharded,
            plain: plain(&rank.device, options.skip_nonfinite(), dtype)?,
        })
    }

    /// Returns the sharded optimizer's report, and the plain one's.
    pub fn step(&mut self, of_rank: impl Fn(usize) -> Grads) -> Result<[Report; 2]> {
        let report = self.sharded.step(&upload(&self.rank.device, &of_rank(self.rank.own))?)?;
        Ok([report, step_plain(&mut self.plain, self.rank.count, of_rank)?])
    }

    pub fn train(&mut self, steps: Range<u64>) -> Result<()> {
        steps.into_iter().try_for_each(|step| self.step(|rank| grads(step, rank)).map(drop))
    }

    /// The weights have the bits of rank 0, and they and our state are within `tolerance` of the plain one's.
    pub fn check(&self, tolerance: f64) -> Result<()> {
        let local = self.sharded.local();
        for (part, weights) in local.parts().iter().zip(&self.weights) {
            let name = part.name();
            let own = weights.read_f32()?;
            let mut of_first = own.clone();
            self.rank.world.process_at_rank(0).broadcast_into(&mut of_first[..]);
            same_bits(name, &own, &of_first)?;
            close(name, &own, &widen(&self.plain.weights(name)?.read_f32()?), tolerance)?;
            equal("the step count", local.step_count(name)?, self.plain.step_count(name)?)?;
        }
        // Against the largest in the share: a lone moment whose terms have all but cancelled has no scale.
        for array in ["weights", "exp_avg", "exp_avg_sq"] {
            let share = |of: &cubestep::Optimizer| {
                local
                    .parts()
                    .iter()
                    .map(|part| of.read(part.name(), array, part.range()))
                    .collect::<Result<Vec<_>, _>>()
            };
            close(
                array,
                &share(local)?.concat(),
                &widen(&share(&self.plain)?.concat()),
                tolerance,
            )?;
        }
        same_bits("the loss scale", &local.loss_scale().read()?, &self.plain.loss_scale().read()?)
    }
}
