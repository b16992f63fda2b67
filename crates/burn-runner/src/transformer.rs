//! Trains a small transformer to predict the next byte of a text.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burn::grad_clipping::GradientClippingConfig;
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use cubestep_burn::{AdamW, Options};
use plotters::prelude::*;

/// Of a longer file, only so much is used.
const MAX_BYTES: u64 = 1 << 30;
/// Steps between two looks at the loss, which is when the host waits for the device.
const STRETCH: u32 = 20;

#[derive(clap::Args)]
pub struct Args {
    /// The text. It is taken as bytes, so any encoding works
    text: PathBuf,
    /// Whose AdamW to train with; give both to compare them
    #[arg(long, default_values = ["cubestep"])]
    optimizer: Vec<Whose>,
    #[arg(long, default_value_t = 500, value_parser = clap::value_parser!(u32).range(40..=1_000_000))]
    steps: u32,
    /// A model so small that a software GPU trains it
    #[arg(long)]
    tiny: bool,
    /// Where to write the plot of the loss, as an SVG
    #[arg(long, value_name = "FILE", default_value = "loss.svg")]
    plot: PathBuf,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Whose {
    Cubestep,
    Burn,
}

#[derive(Clone, Copy)]
struct Size {
    width: usize,
    layers: usize,
    context: usize,
    batch: usize,
}

#[derive(Module, Debug)]
struct Model {
    bytes: Embedding,
    positions: Embedding,
    blocks: TransformerEncoder,
    norm: LayerNorm,
    head: Linear,
}

impl Model {
    fn new(Size { width, layers, context, .. }: Size, device: &Device) -> Self {
        let blocks = TransformerEncoderConfig::new(width, 4 * width, 4, layers)
            .with_norm_first(true)
            .with_dropout(0.0);
        Self {
            bytes: EmbeddingConfig::new(256, width).init(device),
            positions: EmbeddingConfig::new(context, width).init(device),
            blocks: blocks.init(device),
            norm: LayerNormConfig::new(width).init(device),
            head: LinearConfig::new(width, 256).init(device),
        }
    }

    /// The mean loss of each byte of `windows`, given those before it.
    fn loss(&self, windows: Tensor<2, Int>) -> Tensor<1> {
        let ([batch, length], device) = (windows.dims(), windows.device());
        let (inputs, targets) =
            (windows.clone().narrow(1, 0, length - 1), windows.narrow(1, 1, length - 1));
        let x = self.bytes.forward(inputs) + self.positions.weight.val().unsqueeze::<3>();
        let x = TransformerEncoderInput::new(x).mask_attn(generate_autoregressive_mask(
            batch,
            length - 1,
            &device,
        ));
        let logits = self.head.forward(self.norm.forward(self.blocks.forward(x)));
        CrossEntropyLossConfig::new()
            .init(&device)
            .forward(logits.flatten(0, 1), targets.flatten(0, 1))
    }
}

/// Returns the mean loss of each stretch of steps.
fn train(
    mut model: Model,
    whose: Whose,
    text: &[u8],
    size: Size,
    steps: u32,
) -> Result<Vec<(u32, f32)>> {
    let device = model.head.weight.val().device();
    let mut ours = cubestep_burn::Config::new(AdamW::new())
        .options(Options::new().max_grad_norm(1.0))
        .init(&model)?;
    // Burn clips each tensor's norm alone.
    let burns = AdamWConfig::new().with_epsilon(1e-8).with_weight_decay(0.01);
    let mut burns = burns.with_grad_clipping(Some(GradientClippingConfig::Norm(1.0))).init();

    let (mut rng, bar) = (fastrand::Rng::with_seed(1), cubestep_examples::progress(steps)?);
    let (mut curve, mut times, mut losses, mut start) =
        (Vec::new(), Vec::new(), Vec::new(), Instant::now());
    for step in 1..=steps {
        let windows = (0..size.batch)
            .flat_map(|_| &text[rng.usize(..text.len() - size.context)..][..=size.context]);
        let windows = TensorData::new(
            windows.map(|&byte| i32::from(byte)).collect(),
            [size.batch, size.context + 1],
        );
        let loss = model.loss(Tensor::from_data(windows, &device));
        let grads = GradientsParams::from_grads(loss.backward(), &model);
        losses.push(loss.inner());
        let lr =
            2e-3 * (f64::from(step) / 20.0).min(1.0 - 0.9 * f64::from(step) / f64::from(steps));
        model = match whose {
            Whose::Cubestep => ours.step(lr, model, grads),
            Whose::Burn => burns.step(lr, model, grads),
        };
        bar.inc(1);
        if step % STRETCH == 0 || step == steps {
            let count = losses.len() as u32;
            let loss: f32 = Tensor::cat(std::mem::take(&mut losses), 0).mean().into_scalar();
            times.push(std::mem::replace(&mut start, Instant::now()).elapsed() / count);
            bar.suspend(|| println!("step {step:>5}  loss {loss:.4}"));
            curve.push((step, loss));
        }
    }
    bar.finish_and_clear();
    ours.report()?;
    times.sort();
    println!(
        "{whose:?}'s AdamW: a whole training step takes {:.2?}, the median",
        times[(times.len() - 1) / 2]
    );
    ensure!(curve[curve.len() - 1].1 < curve[0].1, "the loss did not fall");
    Ok(curve)
}

fn plot(path: &Path, curves: &[(Whose, Vec<(u32, f32)>)], steps: u32) -> Result<()> {
    let top =
        curves.iter().flat_map(|(_, curve)| curve).fold(0.0, |top: f32, &(_, loss)| top.max(loss));
    let root = SVGBackend::new(path, (720, 400)).into_drawing_area();
    root.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&root)
        .margin(18)
        .x_label_area_size(42)
        .y_label_area_size(50)
        .build_cartesian_2d(0.0..f64::from(steps), 0.0..1.05 * top)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .x_label_formatter(&|step| format!("{step:.0}"))
        .x_desc("step")
        .y_desc("loss, in nats for each byte")
        .label_style(("sans-serif", 15))
        .draw()?;
    for ((whose, curve), colour) in
        curves.iter().zip([RGBColor(0, 114, 178), RGBColor(230, 159, 0)].into_iter().cycle())
    {
        let line = chart.draw_series(LineSeries::new(
            curve.iter().map(|&(step, loss)| (step.into(), loss)),
            colour.stroke_width(2),
        ))?;
        line.label(format!("{whose:?}'s AdamW"))
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2)));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperRight)
        .label_font(("sans-serif", 15))
        .draw()?;
    Ok(root.present()?)
}

pub fn run(device: &Device, args: &Args) -> Result<()> {
    let size = match args.tiny {
        true => Size { width: 32, layers: 1, context: 16, batch: 8 },
        false => Size { width: 256, layers: 6, context: 128, batch: 32 },
    };
    let (mut text, name) = (Vec::new(), args.text.display());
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
        curves.push((whose, train(model, whose, &text, size, args.steps)?));
    }
    plot(&args.plot, &curves, args.steps).with_context(|| args.plot.display().to_string())?;
    println!("wrote {}", args.plot.display());
    Ok(())
}
