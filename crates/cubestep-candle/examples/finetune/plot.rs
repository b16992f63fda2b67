//! The plot of the loss.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

const BLUE: RGBColor = RGBColor(0, 114, 178);
const ORANGE: RGBColor = RGBColor(213, 94, 0);
/// A longer run is drawn as the means of stretches of steps.
const MAX_POINTS: usize = 500;

/// Draws each step's loss, and the held-out loss before and after the run.
pub fn draw(path: &Path, losses: &[f32], [before, after]: [f32; 2]) -> Result<()> {
    // With no light lines, plotters never finishes an axis of integers.
    let steps = losses.len() as f64;
    let stretch = losses.len().div_ceil(MAX_POINTS);
    let point = |(index, losses): (usize, &[f32])| {
        let last_step = index * stretch + losses.len();
        (last_step as f64, losses.iter().sum::<f32>() / losses.len() as f32)
    };
    let curve: Vec<_> = losses.chunks(stretch).enumerate().map(point).collect();
    let held_out = [(0.0, before), (steps, after)];
    let heights = || curve.iter().chain(&held_out).map(|(_, loss)| *loss);
    let bottom = heights().fold(before, f32::min) - 0.1;
    let top = heights().fold(before, f32::max) + 0.1;

    let font = ("sans-serif", 15);
    let root = SVGBackend::new(path, (720, 380)).into_drawing_area();
    root.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&root)
        .margin(18)
        .x_label_area_size(42)
        .y_label_area_size(56)
        .build_cartesian_2d(0.0..steps, bottom..top)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .x_label_formatter(&|step| ((10.0 * step).round() / 10.0).to_string())
        .x_desc("step")
        .y_desc("loss, in nats for each token")
        .label_style(font)
        .draw()?;
    chart
        .draw_series(LineSeries::new(curve.iter().copied(), BLUE.stroke_width(2)))?
        .label("training")
        .legend(|(x, y)| PathElement::new([(x, y), (x + 18, y)], BLUE.stroke_width(2)));
    chart
        .draw_series(held_out.map(|point| Circle::new(point, 5, ORANGE.filled())))?
        .label("held out")
        .legend(|(x, y)| Circle::new((x + 9, y), 5, ORANGE.filled()));
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperRight)
        .label_font(font)
        .draw()?;
    Ok(root.present()?)
}
