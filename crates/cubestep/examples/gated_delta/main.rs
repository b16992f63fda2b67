//! A kernel of one's own. `delta_rule/kernel.rs` has the kernel, and `delta_rule/mod.rs` its launch.
//! This file checks the result against f64.

mod delta_rule;

use anyhow::{Result, ensure};
use clap::Parser;
use cubestep::{Backend, Device};

use delta_rule::Shape;
use delta_rule::problem::{Problem, largest_error};

/// Run a kernel of one's own: the gated delta rule
#[derive(Parser)]
struct Args {
    /// The default is the best backend that this build has
    #[arg(long)]
    backend: Option<Backend>,
}

pub(crate) fn main() -> Result<()> {
    let args = Args::parse();
    let device = args.backend.map_or_else(Device::best, Device::open)?;
    let shape =
        Shape { batch: 1, steps: 5, key_heads: 2, value_heads: 4, key_dim: 64, value_dim: 16 };
    let problem = Problem::random(shape, 1);
    let error = largest_error(&problem.solve(&device)?, &problem.oracle());
    println!("{shape:?} on {device}\nthe largest error against f64 is {error:.1e}");
    ensure!(error <= 1e-5, "that is above 1e-5");
    Ok(())
}
