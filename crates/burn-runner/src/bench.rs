//! Burn's AdamW and ours, on the same tensors, by the method of the main benchmark.

use std::path::Path;

use anyhow::Result;
use burn::grad_clipping::GradientClippingConfig;
use burn::module::Param;
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::Distribution;
use cubestep_bench::timing::{self, Row};
use cubestep_burn::{AdamW, Options};
use cubestep_tests::compare::close;
use cubestep_tests::oracle::{self, Tensor as Expected};

use crate::suite::values;

const LR: f64 = 1e-3;

type Model = Vec<Param<Tensor<1>>>;

/// Those of the main benchmark.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Workload {
    Gpt2,
    Lora,
    Tiny,
}

impl Workload {
    fn name_and_lengths(self) -> (&'static str, Vec<usize>) {
        match self {
            Self::Gpt2 => ("gpt2", cubestep_bench::gpt2()),
            Self::Lora => ("lora", vec![65_536; 448]),
            Self::Tiny => ("tiny", vec![1024; 1000]),
        }
    }
}

pub fn run(device: &Device, workloads: &[Workload], json: Option<&Path>) -> Result<()> {
    let (mut rows, plain) = (Vec::new(), device.clone().without_autodiff());
    for (workload, lengths) in workloads.iter().map(|workload| workload.name_and_lengths()) {
        let random = |len: usize, device| {
            Tensor::<1>::random([len], Distribution::Uniform(-1.0, 1.0), device)
        };
        let grads: Vec<_> = lengths.iter().map(|&len| random(len, &plain)).collect();
        let (last, norm) = (
            lengths.len() - 1,
            grads.iter().map(|grad| oracle::sumsq(&values(grad))).sum::<f64>().sqrt(),
        );
        for (op, ours, clipped) in [
            ("step", true, false),
            ("clip_step", true, true),
            ("burns_step", false, false),
            ("burns_clip_step", false, true),
        ] {
            let mut model: Model =
                lengths.iter().map(|&len| Param::from_tensor(random(len, device))).collect();
            let options = if clipped { Options::new().max_grad_norm(1.0) } else { Options::new() };
            let mut optim =
                cubestep_burn::Config::new(AdamW::new()).options(options).init(&model)?;
            let burns = AdamWConfig::new().with_epsilon(1e-8).with_weight_decay(0.01);
            let mut burns = burns
                .with_grad_clipping(clipped.then_some(GradientClippingConfig::Norm(1.0)))
                .init();
            let (clock, mut want) =
                (optim.inner().device().clone(), Expected::new(&values(&model[last].val())));

            let mut step = |model: &mut Model| {
                let mut given = GradientsParams::new();
                model
                    .iter()
                    .zip(&grads)
                    .for_each(|(param, grad)| given.register(param.id, grad.clone()));
                let old = std::mem::take(model);
                *model = if ours { optim.step(LR, old, given) } else { burns.step(LR, old, given) };
            };
            step(&mut model);
            // Burn clips each tensor by its own norm.
            let grad = values(&grads[last]);
            let clip_factor =
                oracle::clip_factor(if ours { norm } else { oracle::sumsq(&grad).sqrt() }, 1.0);
            want.advance(
                &AdamW::new().lr(LR).into(),
                &grad,
                if clipped { clip_factor } else { 1.0 },
            );
            close("weights", &values(&model[last].val()), &want.weights, 1e-5)?;

            let bytes = if clipped { 32 } else { 28 } * lengths.iter().sum::<usize>();
            let timed = || {
                step(&mut model);
                anyhow::Ok(())
            };
            let row = Row::time(&clock, (workload, op), bytes, timed, || device.sync())?;
            optim.report()?;
            println!("{workload:<6} {op:<16} {:>10.1} µs", row.micros);
            rows.push(row);
        }
    }
    json.map_or(Ok(()), |path| timing::save(&rows, path))
}
