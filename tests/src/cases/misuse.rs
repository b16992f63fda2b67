//! Calls that would make a wrong run are right, or are refused.

use anyhow::Result;
use cubestep::{Buffer, Device, Measurement, Optimizer, Options, Parameter, Sgd, TILE};

use super::has_graphs;
use crate::compare::{equal, refused};
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    a_shard_does_not_clip_or_skip_alone,
    a_recording_of_nothing_is_refused,
    calls_that_would_leave_out_micro_batches_are_refused,
    later_settings_reach_a_callers_graph,
];

fn with_one_weight(device: &Device, options: Options) -> Result<Optimizer> {
    let mut optimizer = Optimizer::new(device, Sgd::new().lr(1.0), options)?;
    optimizer.add([Parameter::zeros("w", 1)])?;
    Ok(optimizer)
}

fn weight(optimizer: &Optimizer) -> Result<f32> {
    Ok(optimizer.read("w", "weights", ..)?[0])
}

fn a_shard_does_not_clip_or_skip_alone(device: &Device) -> Result<()> {
    let mut optimizer = Optimizer::new(device, Sgd::new().lr(1.0), Options::new())?;
    optimizer.add([Parameter::zeros("w", TILE).range_of(0, 2 * TILE)])?;
    let grad = Buffer::filled(device, TILE, 1.0f32)?;
    optimizer.step([&grad])?;

    optimizer.set_max_grad_norm(1.0)?;
    refused(optimizer.step([&grad]), "\"w\" is a shard")?;
    refused(optimizer.record([&grad]), "call `measure` on every shard")?;
    optimizer.accumulate([&grad])?;
    refused(optimizer.step_accumulated(), "\"w\" is a shard")?;
    equal("the weight", weight(&optimizer)?, -1.0)
}

fn a_recording_of_nothing_is_refused(device: &Device) -> Result<()> {
    let mut optimizer = with_one_weight(device, Options::new())?;
    let slab = optimizer.gradient_slab()?;
    refused(optimizer.record(slab.added()), "record a gradient slab's `views()`")
}

fn calls_that_would_leave_out_micro_batches_are_refused(device: &Device) -> Result<()> {
    let mut optimizer = with_one_weight(device, Options::new())?;
    let grad = Buffer::filled(device, 1, 1.0f32)?;
    let recording = optimizer.record([&grad])?;
    optimizer.accumulate([&grad])?;
    refused(optimizer.replay(&recording), "would leave them out")?;
    refused(optimizer.measure([&grad]), "would leave them out")?;
    refused(optimizer.apply([&grad], Measurement(1.0)), "would leave them out")?;
    // A step that is refused adds nothing to the sums.
    refused(optimizer.step([&Buffer::zeros(device, 2)?]), "has 2 elements")?;
    optimizer.step_accumulated()?;
    optimizer.accumulate([&grad])?;
    optimizer.discard_accumulated()?;
    optimizer.replay(&recording)?;
    equal("the weight", weight(&optimizer)?, -2.0)
}

fn later_settings_reach_a_callers_graph(device: &Device) -> Result<()> {
    let client = device.client();
    let grad = Buffer::filled(device, 1, 1.0f32)?;
    for sets_rate_within in [false, true] {
        let mut optimizer = with_one_weight(device, Options::new())?;
        let captures = client.graph_prepare().is_ok() && client.is_capturing();
        equal("whether the device captures", captures, has_graphs(device))?;
        optimizer.step([&grad])?;
        let mut graph = None;
        if captures {
            refused(optimizer.accumulate([&grad]), "add to a `gradient_slab`")?;
            client.start_capture()?;
            let recorded = match sets_rate_within {
                true => optimizer.set_learning_rate(8.0).and_then(|()| optimizer.step([&grad])),
                false => optimizer.step([&grad]),
            };
            // Only some devices can record an upload. The others refuse the capture.
            graph = client.stop_capture().ok().filter(|_| recorded.is_ok());
            equal("whether there is a graph", graph.is_some() || sets_rate_within, true)?;
        }
        for (lr, grad_scale) in [(0.25, 1.0), (0.25, 2.0)] {
            optimizer.set_lr(Optimizer::DEFAULT_GROUP, lr)?;
            optimizer.set_grad_scale(grad_scale)?;
            match &graph {
                // SAFETY: the optimizer and `grad` hold what the graph uses.
                Some(graph) => unsafe { graph.replay() }?,
                None => optimizer.step([&grad])?,
            }
        }
        equal("the weight", weight(&optimizer)?, -1.75)?;
    }
    Ok(())
}
