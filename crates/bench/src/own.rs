//! Other rules on GPT-2, and a user's own kernel.

use anyhow::{Result, ensure};
use cubestep::{Device, Options, Rule, Sgd};
use cubestep_examples::gated_delta::problem::{Problem, largest_error};
use cubestep_examples::gated_delta::{Shape, gated_delta};
use cubestep_examples::lion::Lion;
use cubestep_tests::compare::close;
use cubestep_tests::oracle::{self, widen};

use crate::input::{self, ends};
use crate::model::{Mode, build, gpt2, gradients};
use crate::timing::{Row, Table};

/// `first_step` is the oracle: it takes weights and a gradient, and returns the rule's one state array.
fn time_rule<R: Rule>(
    device: &Device,
    rule: R,
    first_step: impl Fn(&mut [f64], &[f64]) -> Vec<f64>,
) -> Result<Row> {
    let (lengths, state) = (gpt2(), rule.state()[0]);
    let mut optimizer = build(device, rule, &lengths, Mode::Plain, Options::new())?;
    let grads = gradients(&optimizer, Mode::Plain)?;
    optimizer.step(&grads)?;
    for range in ends(lengths[0]) {
        let mut weights = widen(&input::values(0, range.clone()));
        let want = first_step(&mut weights, &widen(&input::values(1, range.clone())));
        close("weights", &optimizer.read("0", "weights", range.clone())?, &weights, 1e-6)?;
        close(state, &optimizer.read("0", state, range)?, &want, 1e-6)?;
    }
    let (first, op) = (optimizer.parts()[0].weights().clone(), format!("{}_step", R::NAME));
    Row::time(
        device,
        ("gpt2", &op),
        20 * lengths.iter().sum::<usize>(),
        || optimizer.step(&grads),
        || first.sync(),
    )
}

pub fn rules(device: &Device, table: &mut Table) -> Result<()> {
    let sgd = Sgd::new().momentum(0.9).nesterov(true).weight_decay(1e-4);
    table.push(time_rule(device, sgd, |weights, grad| {
        let mut buffer = None;
        oracle::sgd(&sgd, weights, &mut buffer, grad);
        buffer.unwrap_or_default()
    })?);
    let lion = Lion { lr: 1e-4, betas: (0.9, 0.99), weight_decay: 0.1 };
    table.push(time_rule(device, lion.clone(), |weights, grad| {
        let mut exp_avg = vec![0.0; grad.len()];
        oracle::lion(&lion, weights, &mut exp_avg, grad);
        exp_avg
    })?);
    Ok(())
}

/// Its arithmetic bounds it, not its bytes, so its share is small.
pub fn delta_rule(device: &Device, table: &mut Table) -> Result<()> {
    let shape = Shape {
        batch: 4,
        steps: 1024,
        key_heads: 16,
        value_heads: 32,
        key_dim: 128,
        value_dim: 128,
    };
    let short = Problem::random(Shape { steps: 16, ..shape }, 1);
    let error = largest_error(&short.solve(device)?, &short.oracle());
    ensure!(error <= 1e-5, "the gated delta rule is off by {error:e}");

    let (x, state, y) = Problem::random(shape, 1).upload(device)?;
    let elements = [&x.q, &x.k, &x.v, &x.g, &x.beta, &y, &state, &state].map(|buffer| buffer.len());
    let step = || gated_delta(shape, &x, &state, &y);
    table.push(Row::time(
        device,
        ("delta", "forward"),
        4 * elements.iter().sum::<usize>(),
        step,
        || y.sync(),
    )?);
    Ok(())
}
