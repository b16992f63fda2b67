//! An update rule of one's own. All of it is in `rule.rs`; this file trains the demo's network with it.

mod rule;

use anyhow::Result;
use cubestep::Device;

pub use rule::Lion;

use crate::demo::Run;

pub(crate) fn run(device: &Device) -> Result<()> {
    // The gradients are of the whole data set, so there is no noise for a long memory to average.
    let lion = Lion { lr: 1e-2, betas: (0.9, 0.9), weight_decay: 0.1 };
    let rules = [lion.clone(), Lion { weight_decay: 0.0, ..lion }];
    Run { choice: Default::default(), seed: 1 }.train(device, rules, true)?.conclude()
}
