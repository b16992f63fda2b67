//! Gradients by name and by id, for owned, adopted and lent tensors together, and in micro-batches.

use anyhow::Result;
use cubestep::{Buffer, Device, Gradients, Optimizer, Options, Parameter, TILE};

use super::model::{Model, default_settings, name, norm, same_state};
use super::smallest;
use crate::compare::{close, equal, refused};
use crate::data::uniform;
use crate::oracle::{Tensor, clip_factor};
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    all_holders_take_one_step_by_any_route,
    a_tensor_in_parts_takes_its_gradient_whole_or_in_pieces,
    bad_gradients_by_name_are_refused,
    a_tensor_that_no_micro_batch_reaches_is_untouched,
];

fn all_holders_take_one_step_by_any_route(device: &Device) -> Result<()> {
    const LEN: usize = 5000;
    let mut optimizer =
        Optimizer::new(device, default_settings(), Options::new().max_grad_norm(1.0))?;
    // The adopted weights, the lent weights and one gradient share an allocation.
    let shared =
        Buffer::from_slice(device, &[uniform(0, LEN), uniform(0, LEN), uniform(1, LEN)].concat())?;
    let adopted = shared.slice(..LEN)?;
    let lent = shared.slice(LEN..2 * LEN)?;
    let grad = shared.slice(2 * LEN..)?;
    let start = uniform(0, LEN);
    optimizer.add([
        Parameter::lent("lent", LEN),
        Parameter::zeros("idle", 3),
        Parameter::owned("owned", &start),
        Parameter::adopted("adopted", &adopted),
    ])?;
    let mut grads = Gradients::new();
    grads.insert("adopted", &Buffer::from_slice(device, &uniform(1, LEN))?);
    grads.insert(optimizer.id("owned")?, &grad).insert_lent(String::from("lent"), &lent, &grad);

    let recording = optimizer.record(&grads)?;
    optimizer.step(&grads)?;
    optimizer.replay(&recording)?;
    let measurement = optimizer.measure(&grads)?;
    optimizer.apply(&grads, measurement)?;

    let mut want = Tensor::new(&start);
    let factor = clip_factor(norm(&vec![Some(uniform(1, LEN)); 3]), 1.0);
    (0..3).for_each(|_| want.advance(&default_settings().into(), &uniform(1, LEN), factor));
    for (name, weights) in
        [("lent", &lent), ("adopted", &adopted), ("owned", optimizer.weights("owned")?)]
    {
        close(name, &weights.read()?, &want.weights, 5e-6)?;
        close(name, &optimizer.read(name, "exp_avg", ..)?, &want.exp_avg, 5e-6)?;
    }
    equal("the idle tensor's step count", optimizer.step_count("idle")?, 0)
}

fn a_tensor_in_parts_takes_its_gradient_whole_or_in_pieces(device: &Device) -> Result<()> {
    let len = 9 * TILE;
    let small = smallest(device)?;
    let [mut listed, mut named] =
        [Model::new(&small, Options::new(), &[len])?, Model::new(&small, Options::new(), &[len])?];
    let grad = Buffer::from_slice(device, &uniform(1000, len))?;
    let mut grads = Gradients::new();
    named.optimizer.step(&*grads.insert("t0", &grad))?;
    grads.clear();
    refused(
        named.optimizer.step(&*grads.insert_piece("t0", 4 * TILE, &grad.slice(4 * TILE..)?)),
        "a part of the gradient of \"t0\" is missing",
    )?;
    named.optimizer.step(&*grads.insert_piece("t0", 0, &grad.slice(..4 * TILE)?))?;
    refused(
        named.optimizer.step(&*grads.insert_piece("t0", 1, &grad.slice(..5)?)),
        "but must be an edge of a part",
    )?;
    (0..2).try_for_each(|_| listed.send(&listed.grads(0)))?;
    same_state(&named.optimizer, &listed.optimizer)
}

fn bad_gradients_by_name_are_refused(device: &Device) -> Result<()> {
    let mut model = Model::new(device, Options::new(), &[4])?;
    let other = Model::new(device, Options::new(), &[4])?;
    model.optimizer.add([Parameter::lent("lent", 4)])?;
    let grad = Buffer::zeros(device, 4)?;
    let weights = Buffer::zeros(device, 4)?;
    let state = model.optimizer.state("t0", "exp_avg")?;
    let mut check =
        |grads: &mut Gradients, message| refused(model.optimizer.step(&*grads), message);
    check(Gradients::new().insert("t9", &grad), "step: tensor \"t9\" is missing")?;
    check(
        Gradients::new().insert(other.optimizer.id("t0")?, &grad),
        "the id of a tensor that is not here",
    )?;
    check(
        Gradients::new().insert("t0", &grad).insert("t0", &grad),
        "the gradient of \"t0\" is listed twice",
    )?;
    check(Gradients::new().insert("t0", &grad.slice(1..)?), "has 3 elements, its weights have 4")?;
    check(
        Gradients::new().insert("lent", &grad),
        "a buffer for the lent tensor \"lent\" is missing",
    )?;
    check(Gradients::new().insert_lent("t0", &weights, &grad), "which is not lent")?;
    check(
        Gradients::new().insert("t0", &weights).insert_lent("lent", &weights, &grad),
        "overlaps \"lent\"",
    )?;
    check(Gradients::new().insert("t0", &state), "overlaps the optimizer's state")?;
    model.check()
}

fn a_tensor_that_no_micro_batch_reaches_is_untouched(device: &Device) -> Result<()> {
    let mut model = Model::new(device, Options::new(), &[5, 5000])?;
    let mut slab = model.optimizer.gradient_slab()?;
    model.optimizer.set_grad_scale(0.5)?;
    for step in 0..20 {
        let mut grads = model.grads(step);
        grads[1].take_if(|_| step != 7);
        let buffers = model.upload(&grads)?;
        slab.zero()?;
        slab.add(&buffers)?;
        slab.add(&*Gradients::new().insert(name(0), &Buffer::zeros(device, 5)?))?;
        model.optimizer.step(slab.added())?;
        model.expect(&grads, 0.5);
    }
    model.check()
}
