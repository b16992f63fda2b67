//! Recorded steps.

use anyhow::Result;
use cubestep::{AdamW, Buffer, Device, LossScale, Optimizer, Options, Parameter};

use super::failures::spoil;
use super::model::{Grads, LENGTHS, Model, same_state, snapshot, spoiled};
use crate::compare::{equal, refused, same_bits};
use crate::suite::on_new_thread;
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    replay_gives_the_bits_of_plain_steps,
    recording_does_not_advance_the_state_or_the_report,
    a_recording_keeps_its_gradients_alive,
    a_stale_or_foreign_recording_is_refused,
    a_failed_gradient_in_any_slot_is_refused,
    a_caller_can_take_on_the_check_of_a_replays_inputs,
    later_plans_leave_a_callers_graph_and_the_report_whole,
    a_summary_that_is_read_late_is_of_its_own_step,
];

fn judging() -> Options {
    Options::new().max_grad_norm(1.0).loss_scale(LossScale::Dynamic)
}

fn refill(buffers: &[Option<Buffer>], grads: &Grads) -> Result<()> {
    let mut pairs = buffers.iter().flatten().zip(grads.iter().flatten());
    Ok(pairs.try_for_each(|(buffer, grad)| buffer.write(grad))?)
}

fn replay_gives_the_bits_of_plain_steps(device: &Device) -> Result<()> {
    for (options, bad) in [(judging(), f32::NAN), (Options::new(), 7.0)] {
        let mut plain = Model::new(device, options, &LENGTHS)?;
        let mut replayed = Model::new(device, options, &LENGTHS)?;
        let buffers = replayed.upload(&plain.grads(0))?;
        let recording = replayed.optimizer.record(&buffers)?;
        equal("whether it is a graph", recording.is_graph(), super::has_graphs(device))?;
        for step in 0..8 {
            let grads = spoiled(plain.grads(step), 1, if step % 3 == 1 { bad } else { 0.0 });
            for optimizer in [&mut plain.optimizer, &mut replayed.optimizer] {
                optimizer.set_lr(Optimizer::DEFAULT_GROUP, 0.1 / (1 + step / 2) as f64)?;
                optimizer.set_grad_scale(1.0 + (step / 5) as f64)?;
            }
            plain.send(&grads)?;
            refill(&buffers, &grads)?;
            // A plain step on other buffers may come between replays, and so may another thread.
            match step {
                3 => replayed.send(&grads)?,
                _ => on_new_thread(|| replayed.optimizer.replay(&recording))?,
            }
            same_state(&replayed.optimizer, &plain.optimizer)?;
            let reports =
                [&replayed, &plain].map(|model| format!("{:?}", model.optimizer.report()));
            equal("the report", &reports[0], &reports[1])?;
        }
    }
    Ok(())
}

fn recording_does_not_advance_the_state_or_the_report(device: &Device) -> Result<()> {
    let mut model = Model::new(device, judging(), &LENGTHS)?;
    model.send(&model.grads(0))?;
    let state = snapshot(&model.optimizer)?;
    let report = model.optimizer.report()?;
    for bad in [1.0, f32::INFINITY] {
        let buffers = model.upload(&spoiled(model.grads(1), 1, bad))?;
        model.optimizer.record(&buffers)?;
        same_bits("the state", &snapshot(&model.optimizer)?, &state)?;
        equal("the report", &model.optimizer.report()?, &report)?;
    }
    Ok(())
}

fn a_recording_keeps_its_gradients_alive(device: &Device) -> Result<()> {
    let mut model = Model::new(device, Options::new(), &LENGTHS)?;
    let grads = model.grads(0);
    let recording = model.optimizer.record(&model.upload(&grads)?)?;
    let _in_their_place = model.upload(&model.grads(1))?;
    model.optimizer.replay(&recording)?;
    model.expect(&grads, 1.0);
    model.check()
}

fn a_stale_or_foreign_recording_is_refused(device: &Device) -> Result<()> {
    let mut model = Model::new(device, judging(), &[5])?;
    let mut other = Model::new(device, judging(), &[5])?;
    let buffers = model.upload(&model.grads(0))?;
    let recording = model.optimizer.record(&buffers)?;
    refused(other.optimizer.replay(&recording), "replay: the recording is not of this optimizer")?;
    model.optimizer.add_group("new", AdamW::new())?;
    refused(model.optimizer.replay(&recording), "record again")?;
    let recording = model.optimizer.record(&buffers)?;
    model.optimizer.add([Parameter::zeros("new", 3)])?;
    refused(model.optimizer.replay(&recording), "record again")?;
    model.check()
}

fn a_failed_gradient_in_any_slot_is_refused(device: &Device) -> Result<()> {
    for slot in 0..3 {
        let mut model = Model::new(device, judging(), &[5; 3])?;
        let grads = model.upload(&model.grads(0))?;
        let recording = model.optimizer.record(&grads)?;
        grads[slot].iter().for_each(spoil);
        refused(model.optimizer.replay(&recording), "replay: the device reported")?;
        refused(model.optimizer.step(&grads), "step: the device reported")?;
        model.check()?;
    }
    Ok(())
}

fn a_caller_can_take_on_the_check_of_a_replays_inputs(device: &Device) -> Result<()> {
    let mut model = Model::new(device, Options::new(), &LENGTHS)?;
    let grads = model.grads(0);
    let buffers = model.upload(&grads)?;
    let recording = model.optimizer.record(&buffers)?.assume_inputs_are_written();
    model.optimizer.replay(&recording)?;
    model.expect(&grads, 1.0);
    buffers[1].iter().for_each(spoil);
    // Without a graph, a replay is a plain step.
    match recording.is_graph() {
        true => model.optimizer.replay(&recording).map(|()| model.expect(&grads, 1.0))?,
        false => refused(model.optimizer.replay(&recording), "replay: the device reported")?,
    }
    model.check()
}

/// A new plan takes over the memory of an earlier plan, which must be in no other use.
fn later_plans_leave_a_callers_graph_and_the_report_whole(device: &Device) -> Result<()> {
    let client = device.client();
    let options = Options::new().skip_nonfinite();
    let mut model = Model::new(device, options, &LENGTHS)?;
    let grads = model.grads(0);
    let buffers = model.upload(&grads)?;
    model.step(&grads, 1.0)?;
    let captures = client.graph_prepare().is_ok() && client.is_capturing();
    let mut graph = None;
    if captures {
        model.optimizer.step(&buffers)?;
        model.expect(&grads, 1.0);
        client.start_capture()?;
        model.optimizer.step(&buffers)?;
        graph = Some(client.stop_capture()?);
    }
    for left_out in [1, 3, 4, 1, 5] {
        let mut some = model.grads(left_out as u64);
        some[left_out] = None;
        model.step(&some, 1.0)?;
        let report = model.optimizer.report()?;
        // These make two plans, and take no step.
        for other in [0, 3] {
            let mut failing = model.upload(&grads)?;
            failing[other] = None;
            failing[4].iter().for_each(spoil);
            refused(model.optimizer.step(&failing), "the device reported")?;
        }
        equal("the report", &model.optimizer.report()?, &report)?;
    }
    if let Some(graph) = graph {
        // SAFETY: the optimizer and `buffers` hold what the graph uses.
        unsafe { graph.replay() }?;
        model.expect(&grads, 1.0);
    }
    model.check()
}

fn a_summary_that_is_read_late_is_of_its_own_step(device: &Device) -> Result<()> {
    for options in [judging(), Options::new()] {
        let mut prompt = Model::new(device, options, &LENGTHS)?;
        let mut late = Model::new(device, options, &LENGTHS)?;
        let buffers = late.upload(&late.grads(0))?;
        let recording = late.optimizer.record(&buffers)?;
        let mut pending = vec![(late.optimizer.summary()?, prompt.optimizer.report()?, 0)];
        for step in 0..5 {
            let grads =
                spoiled(prompt.grads(step), 1, if step % 2 == 1 { f32::INFINITY } else { 0.0 });
            prompt.send(&grads)?;
            refill(&buffers, &grads)?;
            late.optimizer.replay(&recording)?;
            drop(late.optimizer.summary()?);
            pending.push((
                late.optimizer.summary()?,
                prompt.optimizer.report()?,
                prompt.optimizer.skipped_steps()?,
            ));
        }
        drop((recording, late));
        for (summary, report, skipped_steps) in pending {
            let got = on_new_thread(|| summary.wait())?;
            equal("the norm", got.norm.map(f32::to_bits), report.norm.map(f32::to_bits))?;
            equal("the skips", (got.skipped, got.skipped_steps), (report.skipped, skipped_steps))?;
            same_bits(
                "the factors",
                &[got.clip_factor, got.loss_scale],
                &[report.clip_factor, report.loss_scale],
            )?;
        }
    }
    Ok(())
}
