//! State that lives in the host's memory.

use anyhow::{Context, Result};
use cubestep::{
    Adafactor, AdamW, Buffer, Checkpoint, DType, Device, Lamb, LoadOptions, MomentType, Muon,
    Optimizer, Options, Parameter, Precision, Recipe, Rounding, SaveOptions,
};

use crate::compare::{equal, expect, refused, same_bits};
use crate::data::uniform;
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    adamw_gives_the_bits_of_a_run_on_the_device,
    rules_with_several_passes_give_the_bits_of_a_run_on_the_device,
    loads_writes_and_averages_reach_the_host,
    the_device_holds_only_the_window,
    too_little_room_on_either_side_is_refused_and_holds_nothing,
];

/// Room for one or two tiles of each array.
const WINDOW: u64 = 250_000;
const SHAPES: [&[usize]; 5] = [&[3, 5], &[97, 211], &[4, 64, 80], &[0, 3], &[33, 130]];
const LEAST: Precision =
    Precision::new().moments(MomentType::Block8).rounding(Rounding::Split8).f32_below(0);

fn is_cpu(device: &Device) -> bool {
    device.client().properties().hardware.num_cpu_cores.is_some()
}

fn build(
    device: &Device,
    recipe: &Recipe,
    dtype: DType,
    precision: Precision,
) -> Result<Optimizer> {
    let options = Options::new().max_grad_norm(1.0).precision(precision).host_window(WINDOW);
    let values: Vec<_> =
        (0..).zip(SHAPES).map(|(seed, shape)| uniform(seed, shape.iter().product())).collect();
    let parameters = values.iter().zip(SHAPES).enumerate().map(|(index, (values, shape))| {
        Parameter::owned(&index.to_string(), values).shape(shape).dtype(dtype)
    });
    Ok(recipe.clone().options(options).init(device, parameters)?)
}

/// The second step is skipped, and later steps each leave out a tensor.
fn gradients(optimizer: &Optimizer, step: u64) -> Result<Vec<Option<Buffer>>> {
    let grads = (0..).zip(optimizer.parts()).map(|(index, part)| {
        let mut values = uniform(100 * step + index + 100, part.range().len());
        if step == 1 && index == 0 {
            values[0] = f32::NAN;
        }
        (step < 2 || index + 1 != step)
            .then(|| Buffer::from_slice(optimizer.device(), &values))
            .transpose()
    });
    Ok(grads.collect::<Result<_, _>>()?)
}

fn train(optimizer: &mut Optimizer, steps: std::ops::Range<u64>) -> Result<()> {
    for step in steps {
        optimizer.step(gradients(optimizer, step)?.iter().map(Option::as_ref))?;
    }
    Ok(())
}

fn same_state(got: &Optimizer, want: &Optimizer) -> Result<()> {
    let is_same = got.to_bytes(&SaveOptions::new())? == want.to_bytes(&SaveOptions::new())?;
    expect(is_same, || "the checkpoints differ".into())
}

/// The same run with its state on the host, and on the device.
fn both(
    device: &Device,
    recipe: &Recipe,
    dtype: DType,
    precision: Precision,
) -> Result<[Optimizer; 2]> {
    let mut on_host = build(device, recipe, dtype, precision.on_host())?;
    let mut on_device = build(device, recipe, dtype, precision)?;
    train(&mut on_host, 0..4)?;
    train(&mut on_device, 0..4)?;
    same_state(&on_host, &on_device)?;
    Ok([on_host, on_device])
}

fn averaged_adamw() -> Recipe {
    Recipe::new(AdamW::new()).average_all(0.9)
}

fn adamw_gives_the_bits_of_a_run_on_the_device(device: &Device) -> Result<()> {
    both(device, &averaged_adamw(), DType::Bf16, LEAST)?;
    let [mut on_host, mut on_device] =
        both(device, &Recipe::new(AdamW::new()), DType::F32, Precision::new())?;
    let grads = gradients(&on_host, 0)?;
    let recording = on_host.record(grads.iter().map(Option::as_ref))?;
    on_host.replay(&recording)?;
    train(&mut on_device, 0..1)?;
    same_state(&on_host, &on_device)
}

fn rules_with_several_passes_give_the_bits_of_a_run_on_the_device(device: &Device) -> Result<()> {
    let recipes = [
        ("LAMB", Recipe::new(Lamb::new())),
        ("Adafactor", Recipe::new(Adafactor::new()).average_all(0.9)),
        ("Muon", Recipe::new(Muon::new()).stacks("2")),
    ];
    for (name, recipe) in recipes {
        both(device, &recipe, DType::F32, Precision::new()).context(name)?;
    }
    Ok(())
}

fn loads_writes_and_averages_reach_the_host(device: &Device) -> Result<()> {
    let mut pair = both(device, &averaged_adamw(), DType::Bf16, LEAST)?;
    let saved = pair[1].to_bytes(&SaveOptions::new())?;
    let mut averages = Vec::new();
    for optimizer in &mut pair {
        train(optimizer, 4..5)?;
        optimizer.restore(&mut Checkpoint::from_bytes(&saved)?, &LoadOptions::new())?;
        optimizer.write("1", "exp_avg", 4001, &uniform(7, 333))?;
        optimizer.write("1", "weights", 4001, &uniform(8, 333))?;
        optimizer.reset_state("4")?;
        train(optimizer, 5..6)?;
        optimizer.swap_in_average()?;
        averages.push(optimizer.weights("1")?.read_f32()?);
        optimizer.swap_out_average()?;
    }
    same_bits("the averages", &averages[0], &averages[1])?;
    same_state(&pair[0], &pair[1])
}

fn the_device_holds_only_the_window(device: &Device) -> Result<()> {
    const LEN: usize = 1 << 20;
    let options = Options::new().precision(Precision::new().on_host()).host_window(WINDOW);
    let mut optimizer = Optimizer::new(device, AdamW::new(), options)?;
    optimizer.add([Parameter::lent("w", LEN)])?;
    let held = optimizer.footprint();
    if is_cpu(device) {
        return equal("the state", (held.state, held.host), (8 * LEN as u64, 0));
    }
    equal("the state", (held.state, held.host), (0, 8 * LEN as u64))?;
    expect(held.total() <= WINDOW + 1024, || format!("the device holds {held:?}"))?;
    refused(optimizer.state("w", "exp_avg"), "state on the host")
}

fn too_little_room_on_either_side_is_refused_and_holds_nothing(device: &Device) -> Result<()> {
    let options = Options::new().precision(Precision::new().on_host());
    let mut optimizer = Optimizer::new(device, AdamW::new(), options)?;
    let before = optimizer.footprint();
    let lent = (0..90_000).map(|index| Parameter::lent(&index.to_string(), 1 << 24));
    let side = if is_cpu(device) { "out of device memory" } else { "out of host memory" };
    refused(optimizer.add(lent), side)?;
    refused(optimizer.add([Parameter::zeros("w", 1 << 39)]), "out of device memory")?;
    equal("the footprint", optimizer.footprint(), before)?;
    if is_cpu(device) {
        return Ok(());
    }
    let mut cramped = Optimizer::new(device, AdamW::new(), options.host_window(1000))?;
    refused(cramped.add([Parameter::zeros("w", 1)]), "host_window")
}
