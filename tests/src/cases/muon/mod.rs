//! Muon.

pub mod layouts;
pub mod products;

use anyhow::{Context, Result};
use cubestep::{
    AdamW, AdjustLr, Buffer, Device, Lion, Muon, Optimizer, Options, OutputAxis, Parameter, TILE,
};

use super::smallest;
use crate::compare::{close, close_in_norm, equal, expect, refused, same_bits};
use crate::data::uniform;
use crate::oracle::{self, Tensor, clip_factor, sumsq, widen};
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    muon_in_f32_and_adamw_make_one_clipped_step,
    muon_on_matrix_instructions_is_closer_than_pytorchs_bf16,
    a_long_iteration_on_a_gradient_of_low_rank_stays_bounded,
    matrices_that_take_turns_in_small_memory_get_the_same_bits,
    any_size_of_gradient_gives_the_same_direction_and_zero_gives_none,
    muon_refuses_what_is_not_a_whole_matrix,
    cautious_decay_spares_the_weights_that_move_away_from_zero,
];

/// An optimizer whose tensors have `shapes`, start at 0, and are named by their index.
fn with_matrices(device: &Device, muon: &Muon, shapes: &[[usize; 2]]) -> Result<Optimizer> {
    let mut optimizer = Optimizer::new(device, muon.clone(), Options::new())?;
    let tensors = shapes.iter().enumerate();
    optimizer
        .add(tensors.map(|(i, shape)| {
            Parameter::zeros(&i.to_string(), shape[0] * shape[1]).shape(shape)
        }))?;
    Ok(optimizer)
}

/// Steps on `grads`, which share one allocation, and returns each tensor's weights.
fn stepped(optimizer: &mut Optimizer, grads: &[Vec<f32>]) -> Result<Vec<Vec<f32>>> {
    let slab = optimizer.gradient_slab()?;
    slab.views().iter().zip(grads).try_for_each(|(view, grad)| view.write(grad))?;
    optimizer.step(slab.views())?;
    Ok(optimizer.parts().iter().map(|part| part.weights().read()).collect::<Result<_, _>>()?)
}

/// A random matrix of `rank`.
fn of_rank(seed: u64, [rows, columns]: [usize; 2], rank: usize) -> Vec<f32> {
    let dot = |x: &[f32], y: &[f32]| x.iter().zip(y).map(|(x, y)| x * y).sum::<f32>();
    let left = uniform(2 * seed, rows * rank);
    let right = uniform(2 * seed + 1, columns * rank);
    left.chunks(rank).flat_map(|x| right.chunks(rank).map(move |y| dot(x, y))).collect()
}

/// The weights after a first step from 0.
fn first_step(muon: &Muon, shape: &[usize], grad: &[f32]) -> Vec<f64> {
    let mut weights = vec![0.0; grad.len()];
    oracle::muon(muon, shape, &mut weights, &mut vec![0.0; grad.len()], &widen(grad));
    weights
}

fn muon_in_f32_and_adamw_make_one_clipped_step(device: &Device) -> Result<()> {
    let plain = Muon::new().lr(0.5).matrix_instructions(false);
    let schedule =
        vec![(4.08, -6.89, 2.93), (3.95, -6.3, 2.64), (3.74, -5.59, 2.3), (2.88, -3.13, 1.2)];
    let groups = [
        plain.clone(),
        plain.clone().ns_coefficients((1.5, -0.5, 0.0)).nesterov(false).maximize(true),
        plain.clone().ns_schedule(schedule).adjust_lr_fn(AdjustLr::MatchRmsAdamw),
        plain.clone().ns_steps(7).output_axis(OutputAxis::Last),
        plain.ns_steps(0),
    ];
    let tensors: [(usize, &[usize]); 12] = [
        (0, &[70, 131]),
        (1, &[70, 131]),
        (0, &[131, 70]),
        (0, &[65, 65]),
        (0, &[6, 3, 3, 3]),
        (0, &[0, 4]),
        (1, &[1, 9]),
        (2, &[40, 9]),
        (2, &[16, 16]),
        (3, &[9, 40]),
        (3, &[3, 3, 20]),
        (4, &[5, 3]),
    ];
    let mut optimizer = Optimizer::new(device, AdamW::new(), Options::new().max_grad_norm(1.0))?;
    let names: Vec<_> = (0..tensors.len()).map(|index| index.to_string()).collect();
    names
        .iter()
        .zip(&groups)
        .try_for_each(|(name, muon)| optimizer.add_group(name, muon.clone()))?;
    let lens = tensors.map(|(_, shape)| shape.iter().product::<usize>());
    let starts: Vec<_> = (0..).zip(lens).map(|(seed, len)| uniform(seed, len)).collect();
    let matrices = tensors.iter().enumerate().map(|(i, &(group, shape))| {
        Parameter::owned(&names[i], &starts[i]).shape(shape).filters().group(&names[group])
    });
    optimizer.add(matrices.chain([Parameter::zeros("bias", 7)]))?;

    let mut wants: Vec<_> =
        starts.iter().map(|start| (widen(start), vec![0.0; start.len()])).collect();
    let mut bias = Tensor::new(&[0.0; 7]);
    let slab = optimizer.gradient_slab()?;
    let recording = optimizer.record(slab.views())?;
    for step in 1..=3 {
        let mut grads: Vec<_> = (100 * step..)
            .zip(lens.iter().chain(&[7]))
            .map(|(seed, &len)| uniform(seed, len))
            .collect();
        // The bias alone makes the second step skip.
        grads[tensors.len()][0] = if step == 2 { f32::NAN } else { 9.0 };
        slab.views().iter().zip(&grads).try_for_each(|(view, grad)| view.write(grad))?;
        optimizer.replay(&recording)?;
        if step != 2 {
            let factor = clip_factor(sumsq(&grads.concat()).sqrt(), 1.0);
            for ((&(group, shape), (weights, buffer)), grad) in
                tensors.iter().zip(&mut wants).zip(&grads)
            {
                let grad: Vec<_> = grad.iter().map(|&g| factor * f64::from(g)).collect();
                oracle::muon(&groups[group], shape, weights, buffer, &grad);
            }
            bias.advance(&AdamW::new().into(), &grads[tensors.len()], factor);
        }
    }
    for (name, (weights, buffer)) in names.iter().zip(&wants) {
        close("weights", &optimizer.read(name, "weights", ..)?, weights, 2e-5)
            .context(name.clone())?;
        close("momentum_buffer", &optimizer.read(name, "momentum_buffer", ..)?, buffer, 5e-6)?;
    }
    close("the bias", &optimizer.read("bias", "weights", ..)?, &bias.weights, 5e-6)
}

/// On a device with no matrix instructions, this runs in f32.
fn muon_on_matrix_instructions_is_closer_than_pytorchs_bf16(device: &Device) -> Result<()> {
    let shapes =
        [[8, 8], [16, 1032], [1032, 16], [56, 200], [136, 264], [264, 136], [264, 264], [136, 264]];
    let mut grads: Vec<_> =
        (0..).zip(shapes).map(|(seed, [rows, columns])| uniform(seed, rows * columns)).collect();
    grads[7] = of_rank(10, [136, 264], 8);

    let muon = Muon::new().lr(1.0);
    let got = stepped(&mut with_matrices(device, &muon, &shapes)?, &grads)?;
    for (index, shape) in shapes.iter().enumerate() {
        // In bf16, PyTorch is 1.2% from f64 at full rank, and 44% at rank 8.
        let want = first_step(&muon, shape, &grads[index]);
        let tolerance = if index == 7 { 0.2 } else { 0.01 };
        close_in_norm(&format!("matrix {index}"), &got[index], &want, tolerance)?;
    }
    Ok(())
}

/// The default polynomial keeps each singular value below 1.21, and no row is longer than the largest singular value.
fn a_long_iteration_on_a_gradient_of_low_rank_stays_bounded(device: &Device) -> Result<()> {
    let dot = |x: &[f32], y: &[f32]| x.iter().zip(y).map(|(x, y)| x * y).sum::<f32>();
    let muon = Muon::new().lr(1.0).ns_steps(8);
    let grads: Vec<_> =
        (0..16).map(|seed| of_rank(seed, [16, 768], 1 + seed as usize % 4)).collect();
    let steps = stepped(&mut with_matrices(device, &muon, &[[16, 768]; 16])?, &grads)?.concat();
    steps
        .chunks(768)
        .map(|row| dot(row, row).sqrt())
        .try_for_each(|len| expect(len <= 1.25, || format!("a row has the length {len}")))
}

fn matrices_that_take_turns_in_small_memory_get_the_same_bits(device: &Device) -> Result<()> {
    let muon = Muon::new().ns_steps(2);
    let shapes = [[8, 72]; 70];
    let mut grads: Vec<_> = (0..70).map(|seed| uniform(seed, 8 * 72)).collect();
    grads[1][0] = f32::NAN;
    let mut roomy = with_matrices(device, &muon, &shapes)?;
    // One buffer holds 28 of these matrices in f32, so the optimizer shares them out in three rounds of 24.
    let mut tight = with_matrices(&smallest(device)?, &muon, &shapes)?;
    let want = stepped(&mut roomy, &grads)?;
    let got = stepped(&mut tight, &grads)?;
    same_bits("the weights", &got[2..].concat(), &want[2..].concat())?;
    close_in_norm(
        "the neighbour of a NaN",
        &got[0],
        &first_step(&muon, &shapes[0], &grads[0]),
        0.01,
    )?;

    // The work memory holds two copies of a round's matrices, in 16 bits or more.
    let other = roomy.footprint().other;
    expect(other >= 2 * 2 * 70 * 8 * 72, || format!("the footprint has only {other} other bytes"))
}

fn any_size_of_gradient_gives_the_same_direction_and_zero_gives_none(
    device: &Device,
) -> Result<()> {
    let muon = Muon::new().eps(0.0).ns_steps(2).momentum(0.0);
    let grad = uniform(1, 8 * 72);
    // The norm of the fourth is 1.4e38, whose reciprocal is subnormal.
    let grads = [1e-25, 1.0, 1e30, 1e37, 0.0].map(|scale| grad.iter().map(|g| g * scale).collect());
    let got = stepped(&mut with_matrices(device, &muon, &[[8, 72]; 5])?, &grads)?;
    let want = first_step(&muon, &[8, 72], &grad);
    got[..4].iter().try_for_each(|got| close_in_norm("the step", got, &want, 0.01))?;
    close("the step on zeros", &got[4], &[0.0; 8 * 72], 0.0)
}

fn muon_refuses_what_is_not_a_whole_matrix(device: &Device) -> Result<()> {
    let with = |muon| Optimizer::new(device, muon, Options::new());
    let mut optimizer = with(Muon::new())?;
    refused(
        optimizer.add([Parameter::zeros("w", 6)]),
        "\"w\", which has no shape, cannot be used",
    )?;
    refused(optimizer.add([Parameter::zeros("b", 6).shape(&[6])]), "put it in a group of AdamW")?;
    let shard = Parameter::zeros("w", TILE).range_of(0, 2 * TILE).shape(&[2, TILE]);
    refused(optimizer.add([shard]), "needs whole tensors")?;
    equal("the parts", optimizer.parts().len(), 0)?;
    let large = Parameter::zeros("w", 5 * TILE).shape(&[5, TILE]);
    refused(
        Optimizer::new(&smallest(device)?, Muon::new(), Options::new())?.add([large]),
        "the size of \"w\"",
    )?;

    for changed in [Muon::new().ns_steps(4), Muon::new().output_axis(OutputAxis::Last)] {
        refused(optimizer.set_group(Optimizer::DEFAULT_GROUP, changed), "the iteration of group")?;
    }
    refused(with(Muon::new().polar_express().ns_steps(8)), "what `polar_express` takes")?;
    refused(with(Muon::new().ns_steps(100)), "ns_steps is 100, and the limit is 99")?;
    refused(with(Muon::new().ns_schedule(vec![(1.0, 0.0, 0.0); 17])), "the limit is 16")?;
    refused(with(Muon::new().ns_coefficients((f64::NAN, 0.0, 0.0))), "is NaN")?;
    // Matrices with no elements need no work memory.
    optimizer.add([Parameter::zeros("empty", 0).shape(&[3, 0])])?;
    Ok(optimizer.step([&Buffer::zeros(device, 0)?])?)
}

fn cautious_decay_spares_the_weights_that_move_away_from_zero(device: &Device) -> Result<()> {
    let start = uniform(1, 8 * 72);
    let grad = uniform(2, 8 * 72);
    let weights_after = |rule: cubestep::AnyRule| {
        let mut optimizer = Optimizer::new(device, rule, Options::new())?;
        optimizer.add([Parameter::owned("w", &start).shape(&[8, 72])])?;
        anyhow::Ok(stepped(&mut optimizer, std::slice::from_ref(&grad))?.remove(0))
    };

    let adamw = AdamW::new().lr(0.1).weight_decay(2.0).cautious_weight_decay(true);
    let mut want = Tensor::new(&start);
    want.advance(&adamw.into(), &grad, 1.0);
    close("AdamW's weights", &weights_after(adamw.into())?, &want.weights, 2e-6)?;

    let lion = Lion::new().lr(0.1).weight_decay(2.0).cautious_weight_decay(true);
    let kept = |w: f32, g: f32| if w * g < 0.0 { w } else { 0.8 * w };
    let want: Vec<_> =
        start.iter().zip(&grad).map(|(&w, &g)| kept(w, g) - 0.1 * g.signum()).collect();
    close("Lion's weights", &weights_after(lion.into())?, &widen(&want), 2e-6)?;

    let muon = Muon::new()
        .lr(0.1)
        .weight_decay(2.0)
        .matrix_instructions(false)
        .cautious_weight_decay(true);
    let mut want = oracle::MuonState::new(widen(&start));
    want.step(&muon, &[8, 72], &widen(&grad));
    close("Muon's weights", &weights_after(muon.into())?, &want.weights, 2e-5)
}
