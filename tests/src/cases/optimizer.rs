//! The step of a whole model: groups, layouts, missing gradients, threads and memory.

use anyhow::Result;
use cubecl::MemoryScope;
use cubestep::{Adam, AdamW, Buffer, Device, LossScale, Optimizer, Options, Parameter};
use proptest::prelude::*;

use super::adam::settings;
use super::model::{LENGTHS, Model, default_settings, name, norm, same_state, snapshot};
use super::{Fenced, smallest};
use crate::compare::{close, equal, expect, refused, relatively_close, same_bits};
use crate::data::{for_all, lengths, offsets, uniform};
use crate::oracle::{Settings, Tensor, clip_factor};
use crate::suite::on_new_thread;
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    any_groups_and_missing_gradients_match_the_oracle,
    adopted_weights_and_gradients_work_at_any_offset,
    weights_and_gradients_may_share_one_arena,
    lent_weights_may_move_between_steps_and_are_not_kept,
    more_allocations_than_one_launch_binds_work,
    tensors_past_the_limit_on_buffers_are_split,
    settings_change_and_tensors_join_between_steps,
    bias_corrections_hold_at_any_step,
    a_step_with_no_gradients_has_a_norm_of_zero,
    micro_batches_add_up_in_a_slab,
    optimizers_on_two_threads_do_not_disturb_each_other,
    steps_hold_no_more_memory_than_the_state_and_4_mib,
];

fn clipping() -> Options {
    Options::new().max_grad_norm(1.0)
}

fn clipped_steps(model: &mut Model, steps: u64) -> Result<()> {
    (0..steps).try_for_each(|_| {
        let grads = model.grads(model.want[0].1.step);
        model.step(&grads, clip_factor(norm(&grads), 1.0))
    })
}

fn any_groups_and_missing_gradients_match_the_oracle(device: &Device) -> Result<()> {
    let group = (settings(), prop::collection::vec(lengths(), 1..4));
    for_all(8, (prop::collection::vec(group, 1..4), any::<[u16; 3]>()), |(groups, present)| {
        let mut model = Model::new(device, Options::new(), &[])?;
        for (index, (settings, lengths)) in groups.iter().enumerate() {
            settings.add_group(&mut model.optimizer, &index.to_string())?;
            model.add(&index.to_string(), *settings, lengths)?;
        }
        for (seed, present) in (0..).zip(present) {
            let grads = model.grads(seed).into_iter().enumerate();
            model.step(
                &grads.map(|(i, grad)| grad.filter(|_| present >> i & 1 == 1)).collect(),
                1.0,
            )?;
        }
        model.check()
    })
}

/// A model of adopted `weights`, which hold what [`Model::new`] would have given them.
fn adopting(device: &Device, weights: &[Buffer]) -> Result<Model> {
    let mut model = Model::new(device, clipping(), &[])?;
    model.optimizer.add(
        weights.iter().enumerate().map(|(i, weights)| Parameter::adopted(&name(i), weights)),
    )?;
    let tensors =
        (0..).zip(weights).map(|(seed, weights)| Tensor::new(&uniform(seed, weights.len())));
    model.want.extend(tensors.map(|tensor| (default_settings().into(), tensor)));
    Ok(model)
}

fn adopted_weights_and_gradients_work_at_any_offset(device: &Device) -> Result<()> {
    for_all(12, prop::array::uniform2((lengths(), offsets::<3>())), |tensors| {
        let weights = (0..)
            .zip(tensors)
            .map(|(seed, (len, at))| Fenced::new(device, &uniform(seed, len), at[0]));
        let weights = weights.collect::<Result<Vec<_>>>()?;
        let mut model = adopting(device, &[weights[0].view.clone(), weights[1].view.clone()])?;
        for step in [1, 2] {
            let grads = model.grads(step as u64);
            let fenced = grads
                .iter()
                .flatten()
                .zip(tensors)
                .map(|(grad, (_, at))| Fenced::read_only(device, grad, at[step]));
            let fenced = fenced.collect::<Result<Vec<_>>>()?;
            model.optimizer.step(fenced.iter().map(|grad| &grad.view))?;
            model.expect(&grads, clip_factor(norm(&grads), 1.0));
            for (after, before) in fenced.iter().zip(grads.iter().flatten()) {
                same_bits("a gradient", &after.read()?, before)?;
            }
        }
        for (weights, (_, want)) in weights.iter().zip(&model.want) {
            close("the caller's weights", &weights.read()?, &want.weights, 5e-6)?;
        }
        model.check()
    })
}

fn weights_and_gradients_may_share_one_arena(device: &Device) -> Result<()> {
    let grad = uniform(9, 5001);
    let arena =
        Buffer::from_slice(device, &[uniform(0, 5001), uniform(1, 5001), grad.clone()].concat())?;
    let mut model = adopting(device, &[arena.slice(..5001)?, arena.slice(5001..10_002)?])?;
    // Two tensors with one gradient, which counts twice in the norm.
    let shared = arena.slice(10_002..)?;
    model.optimizer.step([&shared, &shared])?;
    let grads = vec![Some(grad); 2];
    model.expect(&grads, clip_factor(norm(&grads), 1.0));
    model.check()
}

fn lent_weights_may_move_between_steps_and_are_not_kept(device: &Device) -> Result<()> {
    let mut model = Model::new(device, clipping(), &[5000, 37, 9])?;
    let mut optimizer = Optimizer::new(device, default_settings(), clipping())?;
    optimizer.add([
        Parameter::lent("a", 5000),
        Parameter::lent("b", 37),
        Parameter::zeros("c", 9),
    ])?;
    let mut weights = [uniform(0, 5000), uniform(1, 37)];
    for offset in [0, 0, 3] {
        let mut grads = model.grads(offset as u64);
        grads[2] = None;
        model.expect(&grads, clip_factor(norm(&grads), 1.0));
        let (a, b) =
            (Fenced::new(device, &weights[0], offset)?, Fenced::new(device, &weights[1], offset)?);
        let grads: Vec<_> = model.upload(&grads)?.into_iter().flatten().collect();
        let first = Some((&a.view, &grads[0]));
        let second = Some((&b.view, &grads[1]));
        refused(
            optimizer.step_lent([second, second, None]),
            "\"a\" has 37 elements, the tensor has 5000",
        )?;
        refused(
            optimizer.step_lent([first, Some((&a.view.slice(..37)?, &grads[1])), None]),
            "\"b\" overlaps \"a\"",
        )?;
        refused(optimizer.step_lent([first, second, second]), "\"c\", which is not lent")?;
        refused(
            optimizer.step([Some(&grads[0]), None, None]),
            "a buffer for the lent tensor \"a\" is missing",
        )?;
        refused(
            optimizer.step([Some(&grads[0].slice(..0)?), None, None]),
            "a buffer for the lent tensor \"a\" is missing",
        )?;
        optimizer.step_lent([first, second, None])?;
        weights = [a.read()?, b.read()?];
        let handle = a.whole.handle().0.clone();
        drop(a);
        expect(handle.can_mut(), || "the optimizer still holds the weights".into())?;
    }
    refused(optimizer.weights("a"), "the lent tensor \"a\" is missing")?;
    refused(optimizer.read("a", "weights", ..), "is missing")?;
    for ((name, got), (_, want)) in ["a", "b"].into_iter().zip(weights).zip(&model.want) {
        close("weights", &got, &want.weights, 5e-6)?;
        close("exp_avg", &optimizer.read(name, "exp_avg", ..)?, &want.exp_avg, 5e-6)?;
    }
    Ok(())
}

fn more_allocations_than_one_launch_binds_work(device: &Device) -> Result<()> {
    let lengths: Vec<_> = (0..300).map(|i| [5, 1024, 4200][i % 3]).collect();
    let mut owned = Model::new(device, clipping(), &lengths)?;
    clipped_steps(&mut owned, 2)?;
    owned.check()?;

    for (device, count) in [(device.clone(), 150), (smallest(device)?, 9)] {
        let weights = (0..count)
            .zip(&lengths)
            .map(|(seed, &len)| Buffer::from_slice(&device, &uniform(seed, len)));
        let mut adopted = adopting(&device, &weights.collect::<cubestep::Result<Vec<_>>>()?)?;
        clipped_steps(&mut adopted, 2)?;
        adopted.check()?;
    }
    Ok(())
}

fn tensors_past_the_limit_on_buffers_are_split(device: &Device) -> Result<()> {
    let mut model = Model::new(&smallest(device)?, clipping(), &[9000, 40_001, 9000])?;
    let ranges: Vec<_> = model.optimizer.parts().iter().map(|part| part.range()).collect();
    equal("the parts", ranges, vec![0..9000, 0..16_384, 16_384..32_768, 32_768..40_001, 0..9000])?;
    clipped_steps(&mut model, 3)?;
    model.check()?;
    let want = norm(&vec![model.grads(2)[1].clone()]);
    let got = model.optimizer.report()?.tensor_norms.get("t1").copied();
    relatively_close("the tensor's norm", got.as_slice(), &[want], 2e-6)?;

    refused(model.optimizer.weights("t1"), "is 160004, and the limit is 65536")?;
    let mut grads = model.upload(&model.grads(0))?;
    grads[2] = None;
    refused(model.optimizer.step(&grads), "a part of the gradient of \"t1\" is missing")
}

fn settings_change_and_tensors_join_between_steps(device: &Device) -> Result<()> {
    let mut model = Model::new(device, clipping(), &LENGTHS)?;
    clipped_steps(&mut model, 2)?;

    let changed = default_settings().betas((0.5, 0.9)).weight_decay(0.0).maximize(true);
    model.optimizer.set_group(Optimizer::DEFAULT_GROUP, changed)?;
    model.optimizer.set_lr(Optimizer::DEFAULT_GROUP, 0.2)?;
    equal("the settings", model.optimizer.group(Optimizer::DEFAULT_GROUP)?, &changed.lr(0.2))?;
    model.want.iter_mut().for_each(|(settings, _)| settings.of = changed.lr(0.2));
    let late = Settings { of: default_settings().amsgrad(true), decoupled: false };
    late.add_group(&mut model.optimizer, "late")?;
    model.add("late", late, &[100, 5000])?;
    clipped_steps(&mut model, 2)?;
    equal("the late group", model.optimizer.group::<Adam>("late")?, &late.adam())?;
    model.check()
}

fn bias_corrections_hold_at_any_step(device: &Device) -> Result<()> {
    for beta in [0.0, 0.9, 0.999, 0.999_99, 0.999_999_99] {
        let settings = AdamW::new().lr(1.0).betas((beta, beta));
        let counts = [0, 1, 9, 1000, 123_456, 1 << 24, 1 << 31, u32::MAX - 1];
        let mut optimizer = Optimizer::new(device, settings, Options::new())?;
        optimizer.add((0..counts.len()).map(|i| Parameter::zeros(&name(i), 1)))?;
        (0..).zip(counts).try_for_each(|(i, count)| optimizer.set_step_count(&name(i), count))?;
        optimizer.step([&Buffer::filled(device, 1, 3.0f32)?; 8])?;
        for (i, count) in counts.into_iter().enumerate() {
            let mut want = Tensor::new(&[0.0]);
            want.step = count.into();
            want.advance(&settings.into(), &[3.0], 1.0);
            let label = format!("the update at beta {beta} and step {}", want.step);
            relatively_close(
                &label,
                &optimizer.read(&name(i), "weights", ..)?,
                &want.weights,
                2e-6,
            )?;
            equal("the step count", optimizer.step_count(&name(i))?, count + 1)?;
        }
    }
    Ok(())
}

fn a_step_with_no_gradients_has_a_norm_of_zero(device: &Device) -> Result<()> {
    for lengths in [&LENGTHS[..], &[]] {
        let mut model = Model::new(device, clipping(), lengths)?;
        let before = snapshot(&model.optimizer)?;
        model.send(&vec![None; lengths.len()])?;
        let report = model.optimizer.report()?;
        equal(
            "the report",
            (report.norm, report.clip_factor, report.skipped),
            (Some(0.0), 1.0, false),
        )?;
        same_bits("the state", &snapshot(&model.optimizer)?, &before)?;
    }
    Ok(())
}

fn micro_batches_add_up_in_a_slab(device: &Device) -> Result<()> {
    for device in [device.clone(), smallest(device)?] {
        let mut model = Model::new(&device, clipping(), &[9000, 0, 20_000, 5])?;
        let mut slab = model.optimizer.gradient_slab()?;
        model.optimizer.set_grad_scale(0.5)?;
        for step in 0..2 {
            let first = model.grads(2 * step);
            let mut second = model.grads(2 * step + 1);
            second[0] = None;
            slab.zero()?;
            slab.add(&model.upload(&first)?)?;
            slab.add(&model.upload(&second)?)?;
            model.optimizer.step(slab.views())?;

            let mut sum = first;
            for (sum, more) in sum.iter_mut().flatten().zip(&second) {
                sum.iter_mut().zip(more.iter().flatten()).for_each(|(sum, more)| *sum += more);
            }
            model.expect(&sum, 0.5 * clip_factor(0.5 * norm(&sum), 1.0));
        }
        model.check()?;
        let own = slab.views().to_vec();
        refused(slab.add(&own), "add: the gradient of \"t0\" overlaps")?;
    }
    Ok(())
}

fn optimizers_on_two_threads_do_not_disturb_each_other(device: &Device) -> Result<()> {
    let train = |lengths: &[usize]| -> Result<Model> {
        let mut model = Model::new(device, clipping(), lengths)?;
        clipped_steps(&mut model, 30)?;
        Ok(model)
    };
    let first = &LENGTHS[..];
    let second = &[300, 5000][..];
    let together = std::thread::scope(|scope| {
        let threads = [first, second].map(|lengths| scope.spawn(move || train(lengths)));
        threads.map(|thread| thread.join().expect("the thread does not panic"))
    });
    for (lengths, model) in [first, second].into_iter().zip(together) {
        // It goes on from a third thread.
        let mut model = model?;
        let mut alone = train(lengths)?;
        on_new_thread(|| clipped_steps(&mut model, 1))?;
        clipped_steps(&mut alone, 1)?;
        same_state(&model.optimizer, &alone.optimizer)?;
    }
    Ok(())
}

fn steps_hold_no_more_memory_than_the_state_and_4_mib(device: &Device) -> Result<()> {
    let in_use = || -> Result<u64> {
        Buffer::zeros(device, 1)?.sync()?;
        Ok(device.client().memory_report(MemoryScope::CurrentStream).usage().bytes_in_use)
    };
    let lengths = [vec![1024; 1000], vec![2_000_003]].concat();
    let grads = lengths.iter().map(|&len| Buffer::filled(device, len, 0.5f32));
    let grads = grads.collect::<cubestep::Result<Vec<_>>>()?;

    let before = in_use()?;
    let mut optimizer =
        Optimizer::new(device, AdamW::new(), clipping().loss_scale(LossScale::Dynamic))?;
    optimizer.add(lengths.iter().enumerate().map(|(i, &len)| Parameter::zeros(&name(i), len)))?;
    let mut after_steps = |steps: u32| -> Result<u64> {
        for step in 0..steps {
            optimizer.set_lr(Optimizer::DEFAULT_GROUP, 1e-4 * f64::from(step))?;
            optimizer.step(&grads)?;
        }
        in_use()
    };
    let warm = after_steps(2)?;
    let later = after_steps(6)?;
    let state = 12 * lengths.iter().sum::<usize>() as u64;
    let held = warm.saturating_sub(before);
    expect((state..state + (4 << 20)).contains(&held), || {
        format!("it holds {held} bytes for {state}")
    })?;
    equal("the memory in use after more steps", later, warm)
}
