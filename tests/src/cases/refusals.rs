//! What an optimizer refuses, with its state left as it was.

use anyhow::Result;
use cubestep::{Adam, AdamW, Buffer, Device, LossScale, Optimizer, Options, Parameter, TILE};

use super::failures::failed_gradients;
use super::model::{Model, default_settings};
use crate::compare::{equal, refused};
use crate::offline;
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    bad_options_and_groups_are_refused,
    one_bad_tensor_refuses_the_whole_addition,
    one_bad_gradient_refuses_the_whole_step,
];

fn bad_options_and_groups_are_refused(device: &Device) -> Result<()> {
    let with = |options| Optimizer::new(device, AdamW::new(), options);
    for bad in [-1.0, f64::NAN] {
        refused(with(Options::new().max_grad_norm(bad)), "new: max_grad_norm is")?;
    }
    for bad in [0.0, -2.0, f64::NAN, f64::INFINITY, 1e-39] {
        refused(with(Options::new().loss_scale(LossScale::Fixed(bad))), "new: loss_scale is")?;
    }
    refused(Optimizer::new(device, AdamW::new().eps(-1.0), Options::new()), "new: eps is -1")?;

    let mut model = Model::new(device, Options::new(), &[5])?;
    let optimizer = &mut model.optimizer;
    let group = Optimizer::DEFAULT_GROUP;
    refused(optimizer.add_group(group, AdamW::new()), "group \"default\" is listed twice")?;
    refused(optimizer.add_group("g", AdamW::new().betas((1.0, 0.9))), "beta1 is 1")?;
    refused(optimizer.set_lr("g", 0.1), "set_lr: group \"g\" is missing")?;
    refused(optimizer.set_lr(group, -0.1), "set_lr: lr is -0.1")?;
    refused(
        optimizer.set_group(group, AdamW::new().amsgrad(true)),
        "the state of group \"default\"",
    )?;
    refused(optimizer.set_group(group, Adam::new()), "is \"adamw\", not \"adam\"")?;
    refused(optimizer.set_grad_scale(f64::INFINITY), "grad_scale is inf")?;
    equal("the settings", optimizer.group(group)?, &default_settings())?;
    model.step(&model.grads(0), 1.0)?;
    model.check()
}

fn one_bad_tensor_refuses_the_whole_addition(device: &Device) -> Result<()> {
    let mut model = Model::new(device, Options::new(), &[5])?;
    let buffer = Buffer::zeros(device, 8)?;
    let integers = Buffer::filled(device, 8, 0u32)?;
    let owned = model.optimizer.weights("t0")?.clone();
    let scale = model.optimizer.loss_scale().clone();
    let foreign = Buffer::zeros(&offline::idle_device(u64::MAX)?, 8)?;
    let long_name = "n".repeat(1025);
    let cases = [
        (Parameter::zeros("t0", 1), "add: tensor \"t0\" is listed twice"),
        (Parameter::zeros("good", 1), "tensor \"good\" is listed twice"),
        (Parameter::adopted("tied", &buffer.slice(7..)?), "\"tied\" overlaps \"good\""),
        (Parameter::adopted("tied", &owned), "\"tied\" overlaps \"t0\""),
        (Parameter::adopted("x", &scale), "overlaps the loss scale"),
        (Parameter::adopted("x", &integers), "\"x\" holds u32"),
        (Parameter::adopted("x", &foreign), "\"x\" is on another device"),
        (Parameter::zeros("x", 1).group("none"), "group \"none\" is missing"),
        (Parameter::zeros("x", TILE).range_of(5, 9 * TILE), "an edge of \"x\" is 5"),
        (Parameter::zeros("x", 5).range_of(0, 9 * TILE), "an edge of \"x\" is 5"),
        (Parameter::zeros("x", TILE).range_of(TILE, TILE + 1), "is not within 0..4097"),
        (Parameter::zeros("x", usize::MAX), "the length of \"x\""),
        (Parameter::zeros(&long_name, 1), "is 1025, and the limit is 1024"),
    ];
    for (bad, message) in cases {
        refused(model.optimizer.add([Parameter::adopted("good", &buffer), bad]), message)?;
    }
    let endless = (0..).map(|i| Parameter::zeros(&i.to_string(), 1));
    refused(model.optimizer.add(endless), "the limit is 100000")?;
    equal("the number of parts", model.optimizer.parts().len(), 1)?;
    Ok(model.optimizer.add([Parameter::adopted("good", &buffer)])?)
}

fn one_bad_gradient_refuses_the_whole_step(device: &Device) -> Result<()> {
    let mut model = Model::new(device, Options::new().max_grad_norm(1e9), &[4, 4])?;
    let good = Buffer::filled(device, 4, 1.0f32)?;
    let [unallocated, unwritten] = failed_gradients(device, 4)?;
    let cases = [
        (
            Buffer::zeros(device, 8)?,
            "step: the gradient of \"t1\" has 8 elements, its weights have 4",
        ),
        (Buffer::filled(device, 4, 0u32)?, "the gradient of \"t1\" holds u32"),
        (Buffer::zeros(&offline::idle_device(u64::MAX)?, 4)?, "is on another device"),
        (model.optimizer.weights("t0")?.clone(), "the gradient of \"t1\" overlaps \"t0\""),
        (unallocated, "step: the device reported"),
        (unwritten, "step: the device reported"),
    ];
    for (bad, message) in &cases {
        refused(model.optimizer.step([&good, bad]), message)?;
    }
    refused(
        model.optimizer.step([&good]),
        "the list of gradients has 1 elements, the list of parts has 2",
    )?;
    refused(model.optimizer.step([&good; 3]), "has 3 elements")?;
    model.optimizer.sync()?;
    model.optimizer.save(tempfile::tempdir()?.path().join("saved"), &Default::default())?;
    model.step(&model.grads(0), 1.0)?;
    model.check()
}
