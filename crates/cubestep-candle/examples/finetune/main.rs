//! Fine-tunes a pretrained language model on a text file. `docs/fine-tuning.md` walks through it.
//!
//! `training.rs` has all that concerns the optimizer, and is the file to copy first.

mod args;
mod config;
mod frozen;
mod hub;
mod llama;
mod output;
mod plot;
mod source;
mod text;
mod training;
mod weights;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;
use indicatif::HumanBytes;

use args::Args;
use llama::Llama;
use output::{Identity, Output};
use text::Corpus;

/// The number of tokens that a sample adds to its prompt.
const SAMPLE_TOKENS: usize = 40;

fn run(args: &Args) -> Result<()> {
    // Nothing is written before the input has passed every check.
    let settings = &args.settings;
    let recipe = training::recipe(args)?;
    let device = args.backend.open()?;
    let text = text::read(&args.file)?;
    let source = hub::find(&args.model)?;
    let tokenizer = text::load_tokenizer(&source.path(source::TOKENIZER))?;
    let model = Llama::load(&source, settings, &device)?;
    let corpus = Corpus::new(&text, &tokenizer, settings.context, model.config.vocab_size)?;
    let prompt = corpus.prompt(args.prompt.as_deref(), &tokenizer)?;
    let mut optimizer = recipe.init(&model.weights.trained)?;

    let identity = Identity::new(settings, model.checksum, corpus.checksum());
    let (output, mut losses) = Output::open(&args.out, identity, args.steps)?;
    let footprint = optimizer.inner().footprint();
    println!(
        "{}: training {} weights on {} tokens, with {} of state on the device and {} on the host",
        source.name,
        model.weights.trained_count(),
        corpus.training_token_count(),
        HumanBytes(footprint.total()),
        HumanBytes(footprint.host),
    );

    let evaluate = |when: &str| -> Result<f32> {
        let detached = model.detached();
        let sample = detached.sample(&prompt, SAMPLE_TOKENS, settings.seed)?;
        println!("sample {when}:\n{}", text::quote(&sample, &tokenizer)?);
        detached.mean_loss(&corpus.held_out(), settings.batch)
    };
    let before = evaluate("before")?;
    if !losses.is_empty() {
        output.load(losses.len(), &model, &mut optimizer)?;
        println!("resuming after step {}", losses.len());
    }
    training::train(args, &model, &corpus, &mut optimizer, &output, &mut losses)?;
    let after = evaluate("after")?;
    ensure!(after.is_finite(), "the held-out loss is not finite; try a lower --lr");

    output.export(args.steps, &source, settings)?;
    plot::draw(&args.out.join("loss.svg"), &losses, [before, after])?;
    println!("saved in {}, with the loss in loss.svg", args.out.display());
    println!("held-out loss {before:.4} -> {after:.4}");
    Ok(())
}

fn main() -> ExitCode {
    match run(&Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
