//! Burn's AdamW and ours, on the same tensors, by the method of the main benchmark.

#[path = "../examples/burn_transformer/backend.rs"]
mod backend;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use burn::grad_clipping::GradientClippingConfig;
use burn::module::Param;
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::Distribution;
use clap::{Parser, ValueEnum};
use cubestep_bench::timing::{self, Row};
use cubestep_burn::{AdamW, Options};
use cubestep_tests::compare::close;
use cubestep_tests::oracle::{self, Tensor as Expected};

const LR: f64 = 1e-3;

type Model = Vec<Param<Tensor<1>>>;

/// Those of the main benchmark.
#[derive(Clone, Copy, ValueEnum)]
enum Workload {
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

/// A way to take a step.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Way {
    Step,
    InPlace,
    Burns,
}

impl Way {
    /// The name of its row.
    fn op(self, clipped: bool) -> &'static str {
        let names = match self {
            Self::Step => ["step", "clip_step"],
            Self::InPlace => ["in_place_step", "in_place_clip_step"],
            Self::Burns => ["burns_step", "burns_clip_step"],
        };
        names[usize::from(clipped)]
    }
}

/// Time Burn's AdamW and ours
#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "wgpu")]
    backend: backend::Backend,
    /// What to measure; it may be repeated
    #[arg(long, default_values = ["gpt2", "lora"])]
    workload: Vec<Workload>,
    /// How to step; it may be repeated
    #[arg(long, default_values = ["step", "in_place", "burns"])]
    way: Vec<Way>,
    /// Also write the rows to this file, as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// `cargo bench` passes this
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

fn values(tensor: &Tensor<1>) -> Vec<f32> {
    tensor.to_data().iter().collect()
}

fn main() -> Result<()> {
    let Args { backend, workload: workloads, way: ways, json, .. } = Args::parse();
    let device = &backend.open();
    let plain = device.clone().without_autodiff();
    let mut rows = Vec::new();
    for (workload, lengths) in workloads.iter().map(|workload| workload.name_and_lengths()) {
        let random = |len: usize, device| {
            Tensor::<1>::random([len], Distribution::Uniform(-1.0, 1.0), device)
        };
        let unit = Param::from_tensor(random(1, device));
        let grads: Vec<_> = lengths.iter().map(|&len| random(len, &plain)).collect();
        let last = lengths.len() - 1;
        let norm = grads.iter().map(|grad| oracle::sumsq(&values(grad))).sum::<f64>().sqrt();
        for (way, clipped) in ways.iter().flat_map(|&way| [(way, false), (way, true)]) {
            let op = way.op(clipped);
            let ours = way != Way::Burns;
            let mut model: Model =
                lengths.iter().map(|&len| Param::from_tensor(random(len, device))).collect();
            let options = if clipped { Options::new().max_grad_norm(1.0) } else { Options::new() };
            let mut optim =
                cubestep_burn::Config::new(AdamW::new()).options(options).init(&model)?;
            let burns = AdamWConfig::new().with_epsilon(1e-8).with_weight_decay(0.01);
            let mut burns = burns
                .with_grad_clipping(clipped.then_some(GradientClippingConfig::Norm(1.0)))
                .init();
            let clock = optim.inner().device().clone();
            let mut want = Expected::new(&values(&model[last].val()));

            // Gradients are made off the clock. Each comes with a backward pass, which frees the leaves of earlier steps.
            let mut run = |model: &mut Model, steps: u32| -> Result<Duration> {
                let given = (0..steps).map(|_| {
                    let mut of_pass = unit.val().sum().backward();
                    let mut by_id = GradientsParams::new();
                    for (param, grad) in model.iter().zip(grads.iter().cloned()) {
                        match way {
                            Way::InPlace => param.grad_replace(&mut of_pass, grad),
                            _ => by_id.register(param.id, grad),
                        }
                    }
                    (of_pass, by_id)
                });
                let given: Vec<_> = given.collect();
                device.sync()?;
                let start = Instant::now();
                for (of_pass, by_id) in given {
                    match way {
                        Way::Step => *model = optim.step(LR, std::mem::take(model), by_id),
                        Way::InPlace => optim.step_in_place(LR, model, of_pass)?,
                        Way::Burns => *model = burns.step(LR, std::mem::take(model), by_id),
                    }
                }
                device.sync()?;
                Ok(start.elapsed())
            };
            run(&mut model, 1)?;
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
            let row =
                Row::of_samples(&clock, (workload, op), bytes, |steps| run(&mut model, steps))?;
            optim.report()?;
            println!("{workload:<6} {op:<18} {:>10.1} µs", row.micros);
            rows.push(row);
        }
    }
    json.map_or(Ok(()), |path| timing::save(&rows, &path))
}
