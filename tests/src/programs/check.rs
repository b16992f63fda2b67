//! Compares what the library holds and reports with what the model wants.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use cubestep::Report;

use super::model::number::{MAX, Number};
use super::model::{Changes, Held, OWED_ERROR, Snapshot, Verdict, Wanted, exactly, norm};
use super::program::name;
use crate::compare::equal;

/// `want` admits `got`.
pub fn number(what: &str, got: impl Into<f64>, want: Number) -> Result<()> {
    let got = got.into();
    ensure!(want.admits(got), "{what} is {got:.7e}, not {want}");
    Ok(())
}

/// Each of `want` admits its element of `got`.
pub fn array(what: &str, got: &[f32], want: &[Number]) -> Result<()> {
    equal(&format!("the length of {what}"), got.len(), want.len())?;
    match got.iter().zip(want).position(|(&got, want)| !want.admits(got.into())) {
        Some(i) => number(&format!("{what}[{i}]"), got[i], want[i]),
        None => Ok(()),
    }
}

/// `after` differs from `before` by `changes` alone.
pub fn snapshot(after: &Snapshot, before: &Snapshot, changes: &Changes) -> Result<()> {
    equal("the loss scale", after.loss_scale, changes.loss_scale.unwrap_or(before.loss_scale))?;
    after.tensors.iter().try_for_each(|(id, held)| {
        let outcome = match changes.tensors.get(id) {
            Some(wanted) => tensor(held, wanted),
            None => tensor(held, &before.tensors[id].unchanged()).context("must not change"),
        };
        outcome.with_context(|| name(*id))
    })
}

fn tensor(held: &Held, wanted: &Wanted) -> Result<()> {
    equal("the step count", held.steps, wanted.steps)?;
    for (((name, _), got), want) in held.member.arrays.iter().zip(&held.state).zip(&wanted.state) {
        array(name, got, want)?;
    }
    array("weights", &held.weights, &wanted.weights)?;
    if let Some((want, slack)) = &wanted.norm_wise {
        let each = want.iter().zip(&held.weights).map(|(want, &got)| want.distance(got.into()));
        let error = each.map(|distance| distance * distance).sum::<f64>().sqrt();
        number("the error of the weights", error, Number::exactly(0).including(*slack))?;
    }
    equal("the length of the average", held.average.len(), wanted.average.len())?;
    if !held.average.is_empty() {
        number(
            "the share that is owed",
            held.owed,
            Number::exactly(wanted.owed).within(OWED_ERROR),
        )?;
    }
    for (i, (got, want)) in held.average.iter().zip(&wanted.average).enumerate() {
        match (*got, *want) {
            (None, None) => {}
            (Some(got), Some(want)) if want.admits(got.into()) => {}
            (_, None) => bail!("the average[{i}] is {got:?}, though it has not started"),
            (_, Some(want)) => bail!("the average[{i}] is {got:?}, not {want}"),
        }
    }
    array("the buffer of weights", &held.buffer, &exactly(&held.member.nearest(&held.weights)))
}

/// The report of a step that measured its gradients. `grads` has the reporting shard's elements of each,
/// in the order in which the tensors were added.
pub fn report(report: &Report, verdict: &Verdict, grads: &[(usize, &[f32])]) -> Result<()> {
    if let Some(skipped) = verdict.skipped {
        equal("skipped", report.skipped, skipped)?;
    }
    let Some(got) = report.norm else { bail!("the norm is missing") };
    number("the norm", got, verdict.norm)?;
    if !report.skipped {
        ensure!(!got.is_nan(), "the norm is NaN, though the step was taken");
        number("the clip factor", report.clip_factor, verdict.clip_factor)?;
    }

    let norms = grads.iter().map(|&(id, grad)| (name(id), norm(grad, verdict.unscale).in_f32()));
    let norms: BTreeMap<_, _> = norms.collect();
    let measured: Vec<_> = report.tensor_norms.keys().collect();
    equal("the list of measured tensors", measured, norms.keys().collect())?;
    for (name, want) in norms {
        number(&format!("the norm of {name}"), report.tensor_norms[&name], want)?;
    }

    for (id, grad) in grads {
        let largest = grad.iter().fold(0.0, |largest: f64, value| largest.max(value.abs().into()));
        let is_spoiled = grad.iter().any(|value| !value.is_finite());
        // A finite gradient is named only if it overflowed when it was scaled.
        let may_overflow = report.skipped && largest * verdict.unscale * (1.0 + 1e-6) > MAX;
        let is_named = report.nonfinite.contains(&name(*id));
        ensure!(
            is_named == is_spoiled || is_named && may_overflow,
            "nonfinite is {:?}",
            report.nonfinite
        );
    }
    let in_order =
        grads.iter().map(|&(id, _)| name(id)).filter(|name| report.nonfinite.contains(name));
    equal("the list of tensors that are not finite", &report.nonfinite, &in_order.collect())?;
    let is_explained = !report.skipped || !report.nonfinite.is_empty() || !got.is_finite();
    ensure!(is_explained, "the step was skipped, though its norm is {got}");
    Ok(())
}
