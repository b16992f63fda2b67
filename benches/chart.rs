//! Draws cubestep's share of the memory limit beside PyTorch's.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use clap::Parser;
use cubestep_bench::timing::Row;

/// Draw the benchmark's chart
#[derive(Parser)]
struct Args {
    /// The benchmark's JSON
    ours: PathBuf,
    /// The JSON of peers/torch_baseline.py, from the same machine
    torch: PathBuf,
    /// The SVG file to write
    out: PathBuf,
    /// The hardware, for the caption
    #[arg(long)]
    hardware: String,
    /// `cargo bench` passes this
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

/// Each bar's workload, op and label, from the top down.
const BARS: [(&str, &str, &str); 8] = [
    ("flat", "sumsq", "sum of squares"),
    ("flat", "divide", "divide"),
    ("flat", "divide_backward", "divide, backward"),
    ("flat", "adamw", "AdamW, one tensor"),
    ("gpt2", "step", "GPT-2"),
    ("gpt2", "clip_step", "GPT-2, clipped"),
    ("lora", "step", "LoRA"),
    ("lora", "clip_step", "LoRA, clipped"),
];

fn read(path: &Path) -> Result<Vec<Row>> {
    let parse = || -> Result<_> { Ok(serde_json::from_slice(&std::fs::read(path)?)?) };
    parse().with_context(|| path.display().to_string())
}

fn speed(rows: &[Row], workload: &str, op: &str) -> Result<f64> {
    let row = rows.iter().find(|row| row.workload == workload && row.op == op);
    Ok(row.with_context(|| format!("there is no row for {workload} {op}"))?.gigabytes_per_second())
}

pub(crate) fn main() -> Result<()> {
    let args = Args::parse();
    let ours = read(&args.ours)?;
    let torch = read(&args.torch)?;
    let limit = speed(&ours, "flat", "copy")?.max(speed(&torch, "flat", "copy")?);
    let font = ("sans-serif", 15);

    let root = SVGBackend::new(&args.out, (760, 460)).into_drawing_area();
    root.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&root)
        .caption(
            format!("Share of the memory limit, {} ({limit:.0} GB/s)", args.hardware),
            ("sans-serif", 19),
        )
        .margin(14)
        .margin_left(150)
        .x_label_area_size(26)
        .build_cartesian_2d(0.0..115.0, 0.0..BARS.len() as f64)?;
    let percent = |share: &f64| format!("{share:.0}%");
    let mut mesh = chart.configure_mesh();
    mesh.disable_y_mesh().disable_y_axis().x_labels(6).max_light_lines(0);
    mesh.x_label_formatter(&percent).label_style(font).draw()?;

    let series = [
        ("cubestep", &ours, RGBColor(0, 114, 178), 0.1),
        ("PyTorch", &torch, RGBColor(230, 159, 0), 0.5),
    ];
    for (name, rows, colour, drop) in series {
        let mut bars = Vec::new();
        let mut values = Vec::new();
        for (index, (workload, op, _)) in BARS.iter().enumerate() {
            let share = 100.0 * speed(rows, workload, op)? / limit;
            let top = (BARS.len() - index) as f64 - drop;
            bars.push(Rectangle::new([(0.0, top), (share, top - 0.38)], colour.filled()));
            let style = TextStyle::from(("sans-serif", 13)).pos(Pos::new(HPos::Left, VPos::Center));
            values.push(Text::new(percent(&share), (share + 0.8, top - 0.2), style));
        }
        let key = move |(x, y)| Rectangle::new([(x, y - 5), (x + 14, y + 5)], colour.filled());
        chart.draw_series(bars)?.label(name).legend(key);
        chart.draw_series(values)?;
    }
    for (index, (.., label)) in BARS.iter().enumerate() {
        let (x, y) = chart.backend_coord(&(0.0, (BARS.len() - index) as f64 - 0.5));
        let style = TextStyle::from(font).pos(Pos::new(HPos::Right, VPos::Center));
        root.draw(&Text::new(*label, (x - 8, y), style))?;
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::LowerRight)
        .label_font(font)
        .background_style(WHITE)
        .draw()?;
    Ok(root.present()?)
}
