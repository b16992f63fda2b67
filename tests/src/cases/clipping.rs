//! Clipping, skipping, the loss scale and the report.

use anyhow::Result;
use cubestep::{AdamW, Buffer, Device, LossScale, Optimizer, Options, Parameter};

use super::model::{Grads, LENGTHS, Model, name, norm, snapshot, spoiled};
use crate::compare::{equal, expect, relatively_close, same_bits};
use crate::oracle::{clip_factor, sumsq};
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    gradients_are_unscaled_then_clipped_and_reported,
    a_non_finite_gradient_changes_nothing_and_is_named,
    without_skipping_nothing_is_measured_or_skipped,
    a_scaled_norm_past_f32_is_still_unscaled_and_clipped,
    the_dynamic_scale_halves_doubles_and_stays_in_bounds,
];

fn scaled(grads: Grads, scale: f32) -> Grads {
    grads.into_iter().map(|grad| Some(grad?.iter().map(|x| x * scale).collect())).collect()
}

fn gradients_are_unscaled_then_clipped_and_reported(device: &Device) -> Result<()> {
    for max_norm in [0.0, 2.0, 1e4, f64::INFINITY] {
        let options = Options::new().max_grad_norm(max_norm).loss_scale(LossScale::Fixed(1000.0));
        let mut model = Model::new(device, options, &LENGTHS)?;
        model.optimizer.set_grad_scale(-0.25)?;
        let mut grads = scaled(model.grads(0), 1000.0);
        grads[3] = None;
        let norm = norm(&grads) / 4000.0;
        model.step(&grads, clip_factor(norm, max_norm) / -4000.0)?;
        model.check()?;

        let report = model.optimizer.report()?;
        let got = [report.norm.unwrap_or(f32::NAN), report.clip_factor, report.loss_scale];
        relatively_close("the report", &got, &[norm, clip_factor(norm, max_norm), 1000.0], 2e-6)?;
        let want =
            grads.iter().enumerate().filter_map(|(i, grad)| Some((name(i), sumsq(grad.as_ref()?))));
        let (names, want): (Vec<_>, Vec<_>) =
            want.map(|(name, sum)| (name, sum.sqrt() / 4000.0)).unzip();
        let (measured, got): (Vec<_>, Vec<_>) = report.tensor_norms.into_iter().unzip();
        equal("the tensors with a norm", measured, names)?;
        relatively_close("their norms", &got, &want, 2e-6)?;
    }
    Ok(())
}

fn a_non_finite_gradient_changes_nothing_and_is_named(device: &Device) -> Result<()> {
    let new = Options::new;
    for options in
        [new().skip_nonfinite(), new().max_grad_norm(1e9), new().loss_scale(LossScale::Fixed(1.0))]
    {
        let mut model = Model::new(device, options, &LENGTHS)?;
        model.step(&model.grads(0), 1.0)?;
        let before = snapshot(&model.optimizer)?;
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            model.send(&spoiled(spoiled(model.grads(1), 1, bad), 4, bad))?;
            let report = model.optimizer.report()?;
            equal(
                "the verdict",
                (report.skipped, report.nonfinite),
                (true, vec![name(1), name(4)]),
            )?;
            same_bits("the state", &snapshot(&model.optimizer)?, &before)?;
        }
        model.step(&model.grads(2), 1.0)?;
        let report = model.optimizer.report()?;
        equal("the next verdict", (report.skipped, report.nonfinite), (false, vec![]))?;
        model.check()?;
    }
    Ok(())
}

fn without_skipping_nothing_is_measured_or_skipped(device: &Device) -> Result<()> {
    let mut model = Model::new(device, Options::new(), &LENGTHS)?;
    model.step(&spoiled(model.grads(0), 1, f32::NAN), 1.0)?;
    let report = model.optimizer.report()?;
    equal("the report", (report.norm, report.skipped, report.loss_scale), (None, false, 1.0))?;
    model.check()
}

fn a_scaled_norm_past_f32_is_still_unscaled_and_clipped(device: &Device) -> Result<()> {
    let options = Options::new().max_grad_norm(1e6).loss_scale(LossScale::Fixed(1024.0));
    let mut model = Model::new(device, options, &LENGTHS)?;
    let grads = scaled(model.grads(0), 3e38);
    let norm = norm(&grads) / 1024.0;
    model.step(&grads, clip_factor(norm, 1e6) / 1024.0)?;
    relatively_close("the norm", model.optimizer.report()?.norm.as_slice(), &[norm], 2e-6)?;
    model.check()
}

fn the_dynamic_scale_halves_doubles_and_stays_in_bounds(device: &Device) -> Result<()> {
    let mut optimizer =
        Optimizer::new(device, AdamW::new(), Options::new().loss_scale(LossScale::Dynamic))?;
    optimizer.add([Parameter::zeros("w", 1)])?;
    let scale = optimizer.loss_scale().clone();
    let clean = Buffer::filled(device, 1, 1.0f32)?;
    let bad = Buffer::filled(device, 1, f32::INFINITY)?;
    let mut after = |steps: usize, grad: &Buffer, exponent: i32| {
        (0..steps).try_for_each(|_| optimizer.step([grad]))?;
        same_bits("the loss scale", &scale.read()?, &[2f32.powi(exponent)])
    };
    after(5, &clean, 16)?;
    // The skip starts the count of clean steps again.
    after(1, &bad, 15)?;
    after(1999, &clean, 15)?;
    after(1, &clean, 16)?;
    after(45, &bad, -24)?;
    scale.write(&[2f32.powi(24)])?;
    after(2000, &clean, 24)?;
    let count = optimizer.step_count("w")?;
    expect(count == 4005, || format!("it counted {count} steps"))
}
