//! The plot of the losses.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

/// The end of a stretch of steps, and its mean loss.
pub struct Point {
    pub step: u32,
    /// Since the end of the first stretch.
    pub seconds: f64,
    pub loss: f32,
}

pub type Curve = Vec<Point>;

const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(213, 94, 0),
    RGBColor(86, 180, 233),
];

/// Draws each named curve, and beneath them either the same by wall time or how far the others lie from the first.
pub fn draw(path: &Path, curves: &[(String, Curve)], by_time: bool) -> Result<()> {
    const LOSS: &str = "loss, in nats for each byte";
    let compares = curves.len() > 1;
    let height = if by_time {
        760
    } else if compares {
        620
    } else {
        380
    };
    let root = SVGBackend::new(path, (720, height)).into_drawing_area();
    root.fill(&WHITE)?;
    let (upper, lower) = root.split_vertically(380);
    let (first, base) = &curves[0];
    // Each point is placed with the first curve's point of the same step at hand.
    let lines = |place: fn(&Point, &Point) -> (f64, f32)| -> Vec<_> {
        let line =
            |curve: &Curve| curve.iter().zip(base).map(|(own, base)| place(own, base)).collect();
        curves.iter().map(|(name, curve)| (&**name, line(curve))).collect()
    };
    panel(&upper, ["step", LOSS], &lines(|own, _| (own.step.into(), own.loss)), true)?;
    if by_time {
        let since = format!("seconds since step {}", base[0].step);
        panel(&lower, [&since, LOSS], &lines(|own, _| (own.seconds, own.loss)), false)?;
    } else if compares {
        let gaps = lines(|own, base| (own.step.into(), 100.0 * (own.loss / base.loss - 1.0)));
        panel(&lower, ["step", &format!("% above {first}")], &gaps, false)?;
    }
    Ok(root.present()?)
}

fn panel(
    area: &DrawingArea<SVGBackend, plotters::coord::Shift>,
    [x_label, y_label]: [&str; 2],
    curves: &[(&str, Vec<(f64, f32)>)],
    legend: bool,
) -> Result<()> {
    // One fold over all three bounds crashes the LLVM of Rust 1.95 at `opt-level = 2`.
    let points = || curves.iter().flat_map(|(_, curve)| curve);
    let end = points().map(|point| point.0).fold(0.01, f64::max);
    let bottom = points().map(|point| point.1).fold(0.0, f32::min);
    let top = points().map(|point| point.1).fold(0.1, f32::max);
    let font = ("sans-serif", 15);
    let mut chart = ChartBuilder::on(area)
        .margin(18)
        .x_label_area_size(42)
        .y_label_area_size(56)
        .build_cartesian_2d(0.0..end, 1.05 * bottom..1.05 * top)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .y_labels(6)
        .x_label_formatter(&|x| ((1e3 * x).round() / 1e3).to_string())
        .x_desc(x_label)
        .y_desc(y_label)
        .label_style(font)
        .draw()?;
    for ((name, curve), colour) in curves.iter().zip(COLOURS.into_iter().cycle()) {
        chart
            .draw_series(LineSeries::new(curve.iter().copied(), colour.stroke_width(2)))?
            .label(*name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2)));
    }
    if legend {
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperRight)
            .label_font(font)
            .draw()?;
    }
    Ok(())
}
