//! Trains a small transformer to predict the next byte of a text.

mod backend;
#[path = "../../../cubestep/examples/digits/choice.rs"]
#[allow(dead_code, reason = "Burn has its own names for the types")]
mod choice;
mod model;
mod plot;

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burn::grad_clipping::GradientClippingConfig;
use burn::optim::AdamWConfig;
use burn::prelude::*;
use burn::tensor::DType;
use clap::Parser;
use cubestep_burn::{AdamW, MomentType, Muon, OptimizerConfig, Options, Precision, Recording};
use indicatif::ProgressBar;

use choice::{Choice, Weights};
use model::{Model, Size};
use plot::{Curve, Point};

/// Of a longer file, only so much is used.
const MAX_BYTES: u64 = 1 << 30;
/// Steps between two looks at the loss, which is when the host waits for the device.
const STRETCH: u32 = 20;
/// Muon's highest learning rate, unless the command line gives one.
const MUON_RATE: f64 = 0.02;

/// Train a small language model on a text file
#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "wgpu")]
    backend: backend::Backend,
    /// The text. It is taken as bytes, so any encoding works
    text: PathBuf,
    /// Whose AdamW to train with: burn, cubestep, or ours in a precision such as bf16_stochastic_8bit.
    /// in_place is our step in place, and graph is a whole training step as one graph. muon and graph_muon train
    /// the hidden matrices with Muon, and muon=0.01 sets its highest rate in place of 0.02. muon_8bit and
    /// graph_muon_8bit hold its momentum in 8 bits. Repeat it to compare them
    #[arg(long, default_values = ["cubestep"], value_parser = whose)]
    optimizer: Vec<Whose>,
    #[arg(long, default_value_t = 500, value_parser = clap::value_parser!(u32).range(40..=1_000_000))]
    steps: u32,
    /// AdamW's highest learning rate
    #[arg(long, default_value_t = 2e-3, value_parser = rate)]
    lr: f64,
    /// A model so small that a software GPU trains it
    #[arg(long)]
    tiny: bool,
    /// Where to write the plot of the loss, as an SVG
    #[arg(long, value_name = "FILE", default_value = "loss.svg")]
    plot: PathBuf,
    /// Also plot the loss by wall time, in place of the gaps between the losses
    #[arg(long)]
    by_time: bool,
}

#[derive(Clone, Copy)]
enum Whose {
    Cubestep(Choice),
    InPlace,
    Graph,
    Burn,
    Muon { rate: f64, is_graph: bool, moments: MomentType },
}

fn rate(text: &str) -> Result<f64, String> {
    let rate = text.parse().ok().filter(|&rate: &f64| rate > 0.0 && rate.is_finite());
    rate.ok_or_else(|| format!("{text:?} is not a positive number"))
}

fn whose(name: &str) -> Result<Whose, String> {
    let (kind, own) = name.split_once('=').map_or((name, None), |(kind, own)| (kind, Some(own)));
    let (kind, moments) = kind
        .strip_suffix("_8bit")
        .map_or((kind, MomentType::F32), |kind| (kind, MomentType::Block8));
    if let "muon" | "graph_muon" = kind {
        return Ok(Whose::Muon {
            rate: own.map_or(Ok(MUON_RATE), rate)?,
            is_graph: kind != "muon",
            moments,
        });
    }
    match name {
        "burn" => Ok(Whose::Burn),
        "in_place" => Ok(Whose::InPlace),
        "graph" => Ok(Whose::Graph),
        "cubestep" => Ok(Whose::Cubestep(Choice::default())),
        choice => choice.parse().map(Whose::Cubestep),
    }
}

impl std::fmt::Display for Whose {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Cubestep(choice) if *choice == Choice::default() => f.write_str("cubestep"),
            Self::Cubestep(choice) => choice.fmt(f),
            Self::InPlace => f.write_str("in_place"),
            Self::Graph => f.write_str("graph"),
            Self::Burn => f.write_str("burn"),
            Self::Muon { rate, is_graph, moments } => {
                let prefix = if *is_graph { "graph_" } else { "" };
                let suffix = if *moments == MomentType::Block8 { "_8bit" } else { "" };
                write!(f, "{prefix}muon{suffix}={rate}")
            }
        }
    }
}

/// Returns the mean loss of each stretch of steps.
fn train(
    device: &Device,
    model: Model,
    whose: Whose,
    text: &[u8],
    size: Size,
    &Args { steps, lr: peak, .. }: &Args,
) -> Result<Curve> {
    let choice = if let Whose::Cubestep(choice) = whose { choice } else { Choice::default() };
    let mut model = match choice.weights {
        Weights::F32 => model,
        Weights::Bf16 => model.cast(DType::BF16),
        Weights::F16 => model.cast(DType::F16),
    };
    let mut config = OptimizerConfig::new(AdamW::new())
        .options(Options::new().max_grad_norm(1.0).precision(choice.precision()));
    if let Whose::Muon { rate, moments, .. } = whose {
        config = config
            .muon(Muon::new().weight_decay(0.01), "head.*")
            .lr_factor("muon", rate / peak)
            .precision("muon", Precision::new().moments(moments));
    }
    let mut ours = config.init(&model)?;
    // Burn clips each tensor's norm alone.
    let burns = AdamWConfig::new().with_epsilon(1e-8).with_weight_decay(0.01);
    let mut burns = burns.with_grad_clipping(Some(GradientClippingConfig::Norm(1.0))).init();

    let example = Tensor::zeros([size.batch, size.context + 1], device);
    let recording = matches!(whose, Whose::Graph | Whose::Muon { is_graph: true, .. })
        .then(|| ours.record(&mut model, example, Model::loss))
        .transpose()?;
    ensure!(recording.iter().all(Recording::is_graph), "this backend has no graphs");

    let mut rng = fastrand::Rng::with_seed(1);
    let bar = ProgressBar::new(steps.into());
    let mut curve = Vec::new();
    let mut times = Vec::new();
    let mut losses = Vec::new();
    let mut start = Instant::now();
    // The first stretch compiles kernels, some of which later runs share. So the plot's clock starts at its end.
    let mut clock = None;
    for step in 1..=steps {
        let windows = (0..size.batch)
            .flat_map(|_| &text[rng.usize(..text.len() - size.context)..][..=size.context]);
        let windows = TensorData::new(
            windows.map(|&byte| i32::from(byte)).collect(),
            [size.batch, size.context + 1],
        );
        let windows = Tensor::from_data(windows, device);
        let lr =
            peak * (f64::from(step) / 20.0).min(1.0 - 0.9 * f64::from(step) / f64::from(steps));
        losses.push(match (whose, &recording) {
            (_, Some(recording)) => ours.replay(recording, lr, &mut model, windows)?,
            (Whose::InPlace, _) => {
                let loss = model.loss(windows);
                ours.step_in_place(lr, &mut model, loss.backward())?;
                loss.inner()
            }
            _ => {
                let (loss, grads) = model.backward(windows);
                model = if let Whose::Burn = whose {
                    burns.step(lr, model, grads)
                } else {
                    ours.step(lr, model, grads)
                };
                loss
            }
        });
        bar.inc(1);
        if step % STRETCH == 0 || step == steps {
            let count = losses.len() as u32;
            let loss: f32 = Tensor::cat(std::mem::take(&mut losses), 0).mean().into_scalar();
            times.push(std::mem::replace(&mut start, Instant::now()).elapsed() / count);
            bar.suspend(|| println!("step {step:>5}  loss {loss:.4}"));
            let seconds = clock.get_or_insert(start).elapsed().as_secs_f64();
            curve.push(Point { step, seconds, loss });
        }
    }
    bar.finish_and_clear();
    ours.report()?;
    times.sort();
    let last = &curve[curve.len() - curve.len().div_ceil(10)..];
    println!(
        "{whose}: the loss ends at {:.4}, over the last tenth. A whole step takes {:.2?}, the median",
        last.iter().map(|point| point.loss).sum::<f32>() / last.len() as f32,
        times[(times.len() - 1) / 2]
    );
    ensure!(curve[curve.len() - 1].loss < curve[0].loss, "the loss did not fall");
    Ok(curve)
}

fn main() -> Result<()> {
    let args = &Args::parse();
    let device = &args.backend.open();
    let size = match args.tiny {
        true => Size { width: 32, layers: 1, context: 16, batch: 8 },
        false => Size { width: 256, layers: 6, context: 128, batch: 32 },
    };
    let mut text = Vec::new();
    let name = args.text.display();
    File::open(&args.text)
        .and_then(|file| file.take(MAX_BYTES).read_to_end(&mut text))
        .with_context(|| name.to_string())?;
    ensure!(
        text.len() > size.context,
        "{name} has {} bytes, and must have more than {}",
        text.len(),
        size.context
    );
    ensure!(
        std::fs::canonicalize(&args.plot).ok() != Some(std::fs::canonicalize(&args.text)?),
        "the plot would overwrite {name}"
    );

    let mut curves = Vec::new();
    for &whose in &args.optimizer {
        device.seed(1);
        let model = Model::new(size, device);
        println!("{} parameters, on {} bytes of text", model.num_params(), text.len());
        curves.push((whose.to_string(), train(device, model, whose, &text, size, args)?));
    }
    plot::draw(&args.plot, &curves, args.by_time)
        .with_context(|| args.plot.display().to_string())?;
    println!("wrote {}", args.plot.display());
    Ok(())
}
