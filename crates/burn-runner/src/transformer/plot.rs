//! The plot of the losses.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

/// A step, and the mean loss of the stretch that it ends.
pub type Curve = Vec<(u32, f32)>;

const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(213, 94, 0),
    RGBColor(86, 180, 233),
];

/// Draws each named curve, and beneath them how far the others lie from the first.
pub fn draw(path: &Path, curves: &[(String, Curve)]) -> Result<()> {
    let compares = curves.len() > 1;
    let root = SVGBackend::new(path, (720, if compares { 620 } else { 380 })).into_drawing_area();
    root.fill(&WHITE)?;
    let (upper, lower) = root.split_vertically(380);
    panel(&upper, "loss, in nats for each byte", curves, true)?;
    if compares {
        let (first, base) = &curves[0];
        let gaps = curves.iter().map(|(name, curve)| {
            let gaps =
                curve.iter().zip(base).map(|(own, base)| (own.0, 100.0 * (own.1 / base.1 - 1.0)));
            (name.clone(), gaps.collect())
        });
        panel(&lower, &format!("% above {first}"), &gaps.collect::<Vec<_>>(), false)?;
    }
    Ok(root.present()?)
}

fn panel(
    area: &DrawingArea<SVGBackend, plotters::coord::Shift>,
    label: &str,
    curves: &[(String, Curve)],
    legend: bool,
) -> Result<()> {
    let points = curves.iter().flat_map(|(_, curve)| curve);
    let (steps, bottom, top) = points
        .fold((1, 0.0f32, 0.1f32), |(steps, bottom, top), &(step, y)| {
            (steps.max(step), bottom.min(y), top.max(y))
        });
    let font = ("sans-serif", 15);
    let mut chart = ChartBuilder::on(area)
        .margin(18)
        .x_label_area_size(42)
        .y_label_area_size(56)
        .build_cartesian_2d(0.0..f64::from(steps), 1.05 * bottom..1.05 * top)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .y_labels(6)
        .x_label_formatter(&|step| format!("{step:.0}"))
        .x_desc("step")
        .y_desc(label)
        .label_style(font)
        .draw()?;
    for ((name, curve), colour) in curves.iter().zip(COLOURS.into_iter().cycle()) {
        let points = curve.iter().map(|&(step, y)| (step.into(), y));
        chart
            .draw_series(LineSeries::new(points, colour.stroke_width(2)))?
            .label(name)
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
