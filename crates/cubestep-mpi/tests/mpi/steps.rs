//! Jobs that are each a test, on 1, 2 and 3 ranks.

use std::path::Path;

use anyhow::{Result, ensure};
use cubestep::{
    AdamW, Backend, Buffer, DType, Device, Groups, Lamb, MomentType, Muon, NAdam, Options,
    Parameter, Precision, Rounding,
};
use cubestep_mpi::{Config, Tensor, Transport};
use cubestep_tests::compare::{close, equal, refused, relatively_close};
use cubestep_tests::data::uniform;
use cubestep_tests::oracle::widen;

use crate::Rank;
use crate::model::{Pair, RULE, config, first_weights, grads, options, tensors, upload};
use crate::suite::Job;
use cubestep_tests::suite::list;

pub const JOBS: &[Job] = list![
    twenty_clipped_steps_match_a_plain_optimizer,
    one_ranks_nonfinite_gradient_makes_all_skip,
    a_gradient_may_be_missing_on_some_ranks_or_on_all,
    a_step_with_no_gradient_at_all_is_refused,
    narrow_weights_and_moments_round_as_in_a_plain_optimizer,
    other_rules_and_the_average_match_a_plain_optimizer,
    one_ranks_mistake_is_an_error_on_all,
    each_rank_holds_its_share_of_gpt2s_state_and_no_weights,
];

fn twenty_clipped_steps_match_a_plain_optimizer(rank: &Rank, _: &Path) -> Result<()> {
    let mut pair = Pair::new(rank, options(), DType::F32)?;
    pair.check(0.0)?;
    for step in 0..20 {
        let [got, want] = pair.step(|rank| grads(step, rank))?;
        ensure!(want.clip_factor < 0.1, "the step was hardly clipped");
        let [got, want] = [got, want].map(|report| {
            report
                .norm
                .into_iter()
                .chain([report.clip_factor])
                .chain(report.tensor_norms.into_values())
                .collect::<Vec<_>>()
        });
        relatively_close("the report", &got, &widen(&want), 1e-5)?;
        pair.check(1e-5)?;
    }
    Ok(())
}

fn one_ranks_nonfinite_gradient_makes_all_skip(rank: &Rank, _: &Path) -> Result<()> {
    for options in [options(), Options::new()] {
        let mut pair = Pair::new(rank, options, DType::F32)?;
        pair.train(0..1)?;
        for bad in [f32::NAN, f32::INFINITY] {
            // The last rank has it, and the first holds that element.
            let [report, _] = pair.step(|of| {
                let mut grads = grads(1, of);
                grads[1].iter_mut().filter(|_| of + 1 == rank.count).for_each(|grad| grad[0] = bad);
                grads
            })?;
            equal(
                "the verdict",
                (report.skipped, report.nonfinite),
                (true, vec!["embedding".into()]),
            )?;
            pair.check(1e-5)?;
        }
        pair.train(2..3)?;
        equal("the step count", pair.sharded.local().step_count("head")?, 2)?;
        pair.check(1e-5)?;
    }
    Ok(())
}

fn a_gradient_may_be_missing_on_some_ranks_or_on_all(rank: &Rank, _: &Path) -> Result<()> {
    let mut pair = Pair::new(rank, options(), DType::F32)?;
    pair.train(0..1)?;
    pair.step(|of| {
        let mut grads = grads(1, of);
        grads[1].take_if(|_| of + 1 < rank.count);
        grads[4] = None;
        grads
    })?;
    equal("the step count", pair.sharded.local().step_count("head")?, 1)?;
    pair.check(1e-5)
}

fn a_step_with_no_gradient_at_all_is_refused(rank: &Rank, _: &Path) -> Result<()> {
    let mut pair = Pair::new(rank, options(), DType::F32)?;
    for step in 0..2 {
        refused(pair.sharded.step([None::<&Buffer>; 6]), "no rank has a gradient for any tensor")?;
        pair.train(step..step + 1)?;
    }
    pair.check(1e-5)
}

fn narrow_weights_and_moments_round_as_in_a_plain_optimizer(rank: &Rank, _: &Path) -> Result<()> {
    for (dtype, rounding) in
        [(DType::Bf16, Rounding::Stochastic), (DType::F16, Rounding::MasterWeights)]
    {
        let precision = Precision::new().moments(MomentType::Block8).rounding(rounding);
        let mut pair = Pair::new(rank, Options::new().precision(precision).seed(9), dtype)?;
        for step in 0..3 {
            // Only one rank's are not zero, so the mean is exact in any order, and the bits must agree.
            pair.step(|of| {
                grads(step, of).into_iter().map(|grad| grad.filter(|_| of == 0)).collect()
            })?;
        }
        pair.check(0.0)?;
    }
    Ok(())
}

/// Muon's stack and LAMB's tensor stay whole, and NAdam's is cut.
fn other_rules_and_the_average_match_a_plain_optimizer(rank: &Rank, folder: &Path) -> Result<()> {
    let groups = Groups::new(NAdam::new())
        .group("muon", Muon::new().ns_steps(1).normuon(true))
        .group("lamb", Lamb::new())
        .average("muon", 0.5);
    let tensors = [("muon", [2, 5, 2000]), ("default", [1, 3, 7000]), ("lamb", [1, 9, 1000])];
    let values = |seed: u64| {
        let each =
            (seed..).zip(tensors).map(|(seed, (_, shape))| uniform(seed, shape.iter().product()));
        each.map(|values| Buffer::from_slice(&rank.device, &values)).collect::<Result<Vec<_>, _>>()
    };
    let weights = values(0)?;
    let wanted = values(0)?;
    let grads = values(10)?;
    let whole = tensors
        .iter()
        .zip(&weights)
        .map(|((name, shape), weights)| Tensor::new(name, weights).shape(shape).group(name));
    let mut sharded = Config::from(groups.clone()).stacks("muon").transport(rank.transport).init(
        &rank.world,
        &rank.device,
        whole,
    )?;
    let mut plain = cubestep::Optimizer::with_groups(&rank.device, &groups, Options::new())?;
    plain.add(tensors.iter().zip(&wanted).map(|((name, shape), weights)| {
        Parameter::adopted(name, weights).shape(shape).stack().group(name)
    }))?;
    let check = || {
        weights
            .iter()
            .zip(&wanted)
            .try_for_each(|(got, want)| close("weights", &got.read()?, &widen(&want.read()?), 1e-6))
    };

    sharded.step(&grads)?;
    sharded.save(folder, &Default::default())?;
    sharded.step(&grads)?;
    sharded.load(folder)?;
    sharded.step(&grads)?;
    (0..2).try_for_each(|_| plain.step(&grads))?;
    sharded.swap_in_average()?;
    plain.swap_in_average()?;
    check()?;
    sharded.swap_out_average()?;
    plain.swap_out_average()?;
    check()
}

fn one_ranks_mistake_is_an_error_on_all(rank: &Rank, folder: &Path) -> Result<()> {
    let last = rank.own + 1 == rank.count;
    let weights = first_weights(rank, DType::F32)?;
    let before = weights[1].read::<f32>()?;
    let usual = || config(rank, options());
    let same = tensors(&weights);
    let attempt = |config: Config, tensors: Vec<Tensor>, message: &str| {
        let (config, tensors) = if last { (config, tensors) } else { (usual(), same.clone()) };
        refused(config.init(&rank.world, &rank.device, tensors), message)
    };
    let with_head = |head: Tensor| [&same[..4], &[head], &same[5..]].concat();
    attempt(usual().group("bad", RULE.lr(-1.0)), same.clone(), "lr is -1")?;
    attempt(usual().bucket_len(0), same.clone(), "bucket_len is 0")?;
    attempt(
        usual(),
        with_head(Tensor::new("head", &weights[1])),
        "\"head\" overlaps \"embedding\"",
    )?;
    if rank.device.backend() == Some(Backend::Cpu) {
        let nccl = usual().transport(Transport::Nccl(DType::F32));
        refused(nccl.init(&rank.world, &rank.device, same.clone()), "NCCL: ")?;
    }
    if rank.count > 1 {
        let shorter = with_head(Tensor::new("head", &weights[4].slice(1..)?));
        attempt(usual(), shorter, "disagrees with rank 0: it has tensor \"head\" of 8999 f32")?;
        attempt(usual(), same[..5].into(), "it has nothing, where rank 0 has tensor \"norm\"")?;
        attempt(usual(), same.iter().rev().cloned().collect(), "it has tensor \"norm\"")?;
        attempt(
            config(rank, options().max_grad_norm(2.0)),
            same.clone(),
            "max_grad_norm: Some(2.0)",
        )?;
        attempt(usual().group("more", RULE), same.clone(), "it has group \"more\"")?;
        attempt(usual().bucket_len(5), same.clone(), "it has bucket_len 5")?;
    }
    equal("the weights after the refusals", weights[1].read::<f32>()?, before)?;

    let mut pair = Pair::new(rank, options(), DType::F32)?;
    let mut given = upload(&rank.device, &grads(0, rank.own))?;
    refused(
        pair.sharded.step(&given[usize::from(last)..]),
        "the list of gradients has 5 elements",
    )?;
    if rank.count > 1 {
        pair.sharded.set_lr("vectors", if last { 0.5 } else { RULE.lr })?;
        refused(pair.sharded.step(&given), "\"lr\":0.5")?;
        pair.sharded.set_lr("vectors", RULE.lr)?;
        let outcome = if last {
            pair.sharded.save(folder, &Default::default())
        } else {
            pair.sharded.step(&given).map(drop)
        };
        refused(outcome, "it has a call of save, where rank 0 has a call of step")?;
    }
    given.swap(0, if last { 3 } else { 0 });
    refused(
        pair.sharded.step(&given),
        "the gradient of \"bias\" has 1 elements, its weights have 37",
    )?;
    pair.train(0..1)?;
    pair.check(1e-5)
}

/// On the CPU whatever the backend, since a software GPU has no buffer for the embedding.
fn each_rank_holds_its_share_of_gpt2s_state_and_no_weights(rank: &Rank, _: &Path) -> Result<()> {
    let device = Device::open(Backend::Cpu)?;
    let lengths = cubestep_bench::gpt2();
    let tensors = lengths
        .iter()
        .enumerate()
        .map(|(i, &len)| Ok(Tensor::new(&i.to_string(), &Buffer::zeros(&device, len)?)));
    let optimizer = Config::new(AdamW::new()).init(
        &rank.world,
        &device,
        tensors.collect::<Result<Vec<_>>>()?,
    )?;
    let held = optimizer.local().footprint();
    let share = lengths.iter().sum::<usize>() as f64 / rank.count as f64;
    let got = [held.state as f32, held.total() as f32];
    relatively_close("the bytes of the state, and of all", &got, &[8.0 * share; 2], 0.001)
}
