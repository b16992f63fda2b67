//! The recipe and the training loop.

use anyhow::{Result, ensure};
use candle_nn::Optimizer as _;
use cubestep_candle::{
    AdamW, AdjustLr, Muon, Optimizer, OptimizerConfig, Options, Precision, Schedule, Selector,
};
use indicatif::{ProgressBar, ProgressStyle};

use crate::args::{Args, RoundingChoice, WeightType};
use crate::llama::Llama;
use crate::output::Output;
use crate::text::Corpus;

const WEIGHT_DECAY: f64 = 0.01;
const MAX_GRAD_NORM: f64 = 1.0;

pub fn recipe(args: &Args) -> Result<OptimizerConfig> {
    let settings = &args.settings;
    let peak = settings.peak_lr();
    ensure!(peak > 0.0 && peak.is_finite(), "--lr must be a number above 0, and is {peak}");
    ensure!(
        settings.rounding == RoundingChoice::Master || settings.weights == WeightType::Bf16,
        "--rounding needs --weights bf16"
    );
    ensure!(
        !settings.muon || settings.rank > 1,
        "--muon needs matrices, so --rank must be above 1"
    );

    let mut precision =
        Precision::new().moments(settings.moments.into()).rounding(settings.rounding.into());
    if args.state_on_host {
        precision = precision.on_host();
    }
    let options =
        Options::new().max_grad_norm(MAX_GRAD_NORM).precision(precision).seed(settings.seed);
    let mut recipe = OptimizerConfig::new(AdamW::new().lr(peak).weight_decay(WEIGHT_DECAY))
        .options(options)
        .no_decay(Selector::RankBelow(2));
    if settings.muon {
        // Muon's updates then have the size of AdamW's, so one rate serves both rules.
        let muon = Muon::new().adjust_lr_fn(AdjustLr::MatchRmsAdamw).weight_decay(WEIGHT_DECAY);
        // LoRA does not train the output layer, and a model with tied embeddings has none.
        let output_layer = Selector::Optional(Box::new("lm_head.*".into()));
        recipe = recipe.muon(muon, output_layer);
    }
    Ok(recipe)
}

/// Trains until step `args.steps`. `losses` has the loss of each step that has been taken.
pub fn train(
    args: &Args,
    model: &Llama,
    corpus: &Corpus,
    optimizer: &mut Optimizer,
    output: &Output,
    losses: &mut Vec<f32>,
) -> Result<()> {
    let settings = &args.settings;
    let tenth = args.steps.div_ceil(10);
    // Steps count from 1 and the curve ends one step late, so that no step has a rate of 0.
    let schedule = Schedule::cosine(settings.peak_lr(), tenth, args.steps + 1)?;
    // The step takes the mean of the micro-batches' gradients, and clips that.
    optimizer.set_grad_scale(1.0 / settings.accumulate as f64)?;

    let windows_per_step = settings.batch * settings.accumulate;
    let mut windows = corpus.training(settings.seed, losses.len() * windows_per_step);
    let bar = progress_bar(losses.len(), args.steps)?;
    for step in losses.len() + 1..=args.steps {
        let mut loss_sum = 0.0;
        for _ in 0..settings.accumulate {
            let micro_batch: Vec<_> = windows.by_ref().take(settings.batch).collect();
            let loss = model.loss(&micro_batch)?;
            optimizer.backward_accumulate(&loss)?;
            loss_sum += loss.to_scalar::<f32>()?;
        }
        optimizer.set_learning_rate(schedule.lr(step));
        optimizer.step_accumulated()?;

        let loss = loss_sum / settings.accumulate as f32;
        let report = optimizer.report()?;
        ensure!(
            loss.is_finite() && !report.skipped,
            "the loss or a gradient is not finite in step {step}; try a lower --lr"
        );
        losses.push(loss);
        let figures = format!("loss {loss:.4}  gradient norm {:.3}", report.norm.unwrap_or(0.0));
        if step % tenth == 0 {
            bar.suspend(|| println!("step {step:>4}  {figures}"));
        }
        bar.set_message(figures);
        bar.inc(1);
        if step % args.save_every == 0 || step == args.steps {
            output.save(losses, model, optimizer)?;
        }
    }
    bar.finish_and_clear();
    Ok(())
}

fn progress_bar(done: usize, steps: usize) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}  {eta} left")?;
    let bar = ProgressBar::new(steps as u64).with_style(style).with_position(done as u64);
    bar.reset_eta();
    bar.tick();
    Ok(bar)
}
