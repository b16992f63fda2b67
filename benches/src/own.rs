//! A user's own kernel.

use anyhow::{Result, ensure};
use cubestep::Device;
use cubestep_tests::examples::delta_rule::problem::{Problem, largest_error};
use cubestep_tests::examples::delta_rule::{Shape, gated_delta};

use crate::timing::{Row, Table};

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
