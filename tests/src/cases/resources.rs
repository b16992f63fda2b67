//! What the device is asked for: allocations, launches and compiled kernels. Nothing here is timed.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use cubecl::MemoryScope;
use cubestep::packed::{Attribute, Column, Input, Layout, Rows, Settings};
use cubestep::{
    Adafactor, AdamW, Buffer, Device, ErrorKind, Groups, Muon, Optimizer, Options, PackedAdam,
    Parameter, TILE, packed_adam_run,
};

use super::model::{Model, adamw_on, default_settings};
use super::smallest;
use crate::compare::{equal, expect, refused, same_bits};
use crate::data::{resnet50_shapes, uniform};
use crate::offline;
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    state_and_large_buffers_stay_out_of_the_pool,
    a_buffer_does_not_pin_its_page,
    tensors_that_are_added_one_by_one_share_slabs,
    by_address_a_thousand_allocations_take_one_update,
    a_changing_set_of_experts_compiles_few_kernels,
    a_changing_set_of_gradients_compiles_and_allocates_nothing,
    what_no_device_could_hold_is_refused_at_once,
    whatever_add_accepts_can_step,
    adafactor_takes_less_memory_than_adamw_on_resnet_50,
    no_step_write_or_densification_reads,
    a_mask_is_split_with_its_scene,
    a_client_is_refused_wherever_its_backend_is,
    muon_takes_the_plain_kernel_on_gfx1250,
];

/// The bytes in use in CubeCL's pools, and in allocations of their own.
fn in_use(device: &Device) -> Result<(u64, u64)> {
    device.sync()?;
    let streams = device.client().memory_report(MemoryScope::CurrentStream).streams;
    let pooled =
        streams.iter().flat_map(|stream| &stream.pools.dynamic).map(|pool| pool.usage.bytes_in_use);
    Ok((pooled.sum(), streams.iter().map(|stream| stream.pools.dedicated.usage.bytes_in_use).sum()))
}

/// One large allocation in the pool would set the size of all its later pages.
fn state_and_large_buffers_stay_out_of_the_pool(device: &Device) -> Result<()> {
    const LEN: usize = 1 << 20;
    let before = in_use(device)?;
    let mut optimizer =
        adamw_on(device, Options::new().max_grad_norm(1.0), [Parameter::zeros("w", LEN)])?;
    let slab = optimizer.gradient_slab()?;
    let grad = Buffer::zeros(device, LEN)?;
    let _recording = optimizer.record(slab.views())?;
    optimizer.step([&grad])?;
    let after = in_use(device)?;
    let is_outside = after.0 < before.0 + (1 << 16) && after.1 >= 5 * 4 * LEN as u64;
    expect(is_outside, || {
        format!("the bytes in and outside the pool went from {before:?} to {after:?}")
    })
}

fn a_buffer_does_not_pin_its_page(device: &Device) -> Result<()> {
    let buffer = Buffer::filled(device, 100_000, 1.0f32)?;
    let other = Buffer::filled(device, 100_000, 1.0f32)?;
    let tensors = ["a", "b"].map(|name| Parameter::zeros(name, 100_000));
    let mut optimizer = adamw_on(device, Options::new(), tensors)?;
    optimizer.step([&buffer, &other])?;
    device.sync()?;
    device.client().flush()?;
    expect(!buffer.handle().0.memory.is_bound(), || "the buffer holds a binding".into())
}

fn by_address_a_thousand_allocations_take_one_update(_: &Device) -> Result<()> {
    let (sender, launched) = std::sync::mpsc::channel();
    let device = offline::watched_amd_device("gfx1100", move |name| drop(sender.send(name)))?;
    let buffers = || (0..1000).map(|_| Buffer::zeros(&device, 8)).collect::<Result<Vec<_>, _>>();
    let weights = buffers()?;
    let grads = buffers()?;
    let adopt = |(index, own): (usize, _)| Parameter::adopted(&index.to_string(), own);
    let mut optimizer = adamw_on(&device, Options::new(), weights.iter().enumerate().map(adopt))?;
    optimizer.step(&grads)?;
    launched.try_iter().for_each(drop);
    optimizer.step(&grads)?;
    let updates = launched.try_iter().filter(|kernel| kernel.contains("UpdateMany"));
    equal("the launches of the update", updates.count(), 1)
}

/// A device that runs nothing, and the kernel of each launch on it.
fn counting_device() -> Result<(Device, Arc<Mutex<Vec<String>>>)> {
    let launches = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&launches);
    Ok((offline::watched_device(move |kernel| log.lock().unwrap().push(kernel))?, launches))
}

fn tensors_that_are_added_one_by_one_share_slabs(device: &Device) -> Result<()> {
    let (idle, launches) = counting_device()?;
    let mut optimizer = adamw_on(&idle, Options::new(), [])?;
    (0..3000).try_for_each(|index| optimizer.add([Parameter::zeros(&index.to_string(), 8)]))?;
    let slab = optimizer.gradient_slab()?;
    optimizer.step(slab.views())?;
    idle.sync()?;
    let count = launches.lock().unwrap().len();
    ensure!(count < 300, "adding and stepping took {count} launches");

    let mut model = Model::new(device, Options::new(), &[])?;
    for len in (0..40).map(|index| [37, 0, 5, 600][index % 4]) {
        model.add(Optimizer::DEFAULT_GROUP, default_settings().into(), &[len])?;
        model.step(
            &model
                .grads(len as u64)
                .into_iter()
                .enumerate()
                .map(|(i, grad)| grad.filter(|_| i % 8 < 2 || len == 600))
                .collect(),
            1.0,
        )?;
    }
    model.check()
}

fn a_changing_set_of_experts_compiles_few_kernels(_: &Device) -> Result<()> {
    let (device, launches) = counting_device()?;
    let experts = (0..16).map(|_| Buffer::zeros(&device, 128)).collect::<Result<Vec<_>, _>>()?;
    let half = |index: usize, start: usize| experts[index % 16].slice(start..start + 64);
    let weights = (0..16).map(|index| Ok(Parameter::adopted(&index.to_string(), &half(index, 0)?)));
    let mut optimizer = adamw_on(&device, Options::new(), weights.collect::<Result<Vec<_>>>()?)?;
    let mut rng = fastrand::Rng::with_seed(1);
    for step in 0..100 {
        // Each gradient lies beside its own weights, or beside another expert's.
        let grads = (0..16).map(|index| rng.bool().then(|| half(index + step % 2, 64)).transpose());
        optimizer.step(&grads.collect::<Result<Vec<_>, _>>()?)?;
    }
    device.sync()?;
    let launches = launches.lock().unwrap();
    let updates: HashSet<_> =
        launches.iter().filter(|kernel| kernel.contains("UpdateMany")).collect();
    ensure!((1..=5).contains(&updates.len()), "there are {} variants of the update", updates.len());
    Ok(())
}

fn a_changing_set_of_gradients_compiles_and_allocates_nothing(_: &Device) -> Result<()> {
    const COUNT: usize = 90;
    for is_adopted in [false, true] {
        let (device, launches) = counting_device()?;
        let buffers =
            || (0..COUNT).map(|_| Buffer::zeros(&device, 5000)).collect::<Result<Vec<_>, _>>();
        let weights = buffers()?;
        let grads = buffers()?;
        let tensors = weights.iter().enumerate().map(|(index, weights)| match is_adopted {
            true => Parameter::adopted(&index.to_string(), weights),
            false => Parameter::zeros(&index.to_string(), weights.len()),
        });
        let mut optimizer = adamw_on(&device, Options::new().max_grad_norm(1.0), tensors)?;
        let mut rng = fastrand::Rng::with_seed(1);
        let mut steps = |count: usize, quarters: u8| -> Result<_> {
            for _ in 0..count {
                optimizer
                    .step(grads.iter().map(|grad| (rng.u8(..4) < quarters).then_some(grad)))?;
            }
            device.sync()?;
            let kernels: HashSet<_> = launches.lock().unwrap().iter().cloned().collect();
            Ok((kernels.len(), optimizer.footprint().total()))
        };
        let full = steps(1, 4)?;
        let second = steps(1, 3)?;
        equal("the kernels and the bytes", (steps(20, 3)?, steps(20, 2)?), (second, second))?;
        equal("the kernels", second.0, full.0)?;
    }
    Ok(())
}

fn what_no_device_could_hold_is_refused_at_once(device: &Device) -> Result<()> {
    let mut optimizer = adamw_on(device, Options::new(), [])?;
    let longest = usize::try_from(1u64 << 40).unwrap_or(1 << 28);
    let added =
        optimizer.add((0..99_999).map(|index| Parameter::zeros(&index.to_string(), longest)));
    let is_typed =
        added.as_ref().is_err_and(|error| matches!(error.kind(), ErrorKind::OutOfMemory { .. }));
    ensure!(is_typed && optimizer.parts().is_empty(), "the result is {added:?}");
    let mut in_small_buffers =
        adamw_on(&smallest(&offline::idle_device(u64::MAX)?)?, Options::new(), [])?;
    refused(
        in_small_buffers.add((0..128).map(|index| Parameter::zeros(&index.to_string(), 1 << 28))),
        "the number of parts is 2097152",
    )?;

    let mut scene = PackedAdam::new(
        device,
        &Settings::new(),
        0,
        [Attribute::owned("a", 4096, Layout::RowMajor, &[])],
    )?;
    let reason = if usize::BITS == 64 { "out of device memory" } else { "the limit is" };
    refused(scene.densify(&[Rows::Zeros(u32::MAX as usize)]), reason)
}

/// The smallest device's table has 16,384 words. A part takes 28 of them, and each tile one more.
fn whatever_add_accepts_can_step(_: &Device) -> Result<()> {
    type Named<'a> = &'a dyn Fn(&str) -> Result<Parameter<'static>>;
    let device = smallest(&offline::idle_device(u64::MAX)?)?;
    let options = Options::new().max_grad_norm(1.0);
    // This tensor begins off a vector boundary, and so has two tiles.
    let adopted =
        |name: &str| Ok(Parameter::adopted(name, &Buffer::zeros(&device, TILE + 1)?.slice(1..)?));
    let kinds: [(Named, usize); 4] = [
        (&|name| Ok(Parameter::zeros(name, 8)), 564),
        (&|name| Ok(Parameter::zeros(name, 0)), 585),
        (&|name| Ok(Parameter::zeros(name, 40 * TILE)), 51),
        (&adopted, 546),
    ];
    for (tensor, most) in kinds {
        let tensors = |numbers: Range<usize>| {
            numbers.map(|number| tensor(&number.to_string())).collect::<Result<Vec<_>>>()
        };
        let mut optimizer = adamw_on(&device, options, [])?;
        refused(optimizer.add(tensors(0..1100)?), "the size of a step's table")?;
        optimizer.add(tensors(0..most)?)?;
        refused(optimizer.add(tensors(most..most + 1)?), "among several optimizers")?;

        let mut slab = optimizer.gradient_slab()?;
        let grads = optimizer.gradient_slab()?;
        slab.add(grads.views())?;
        optimizer.step(slab.views())?;
    }
    Ok(())
}

fn adafactor_takes_less_memory_than_adamw_on_resnet_50(_: &Device) -> Result<()> {
    let webgpu = offline::idle_device(u64::MAX)?.restricted(128 << 20, 7)?;
    let bytes = |groups: Groups| -> Result<u64> {
        let mut optimizer = Optimizer::with_groups(&webgpu, &groups, Options::new())?;
        let shapes = resnet50_shapes();
        optimizer.add(shapes.iter().enumerate().map(|(index, shape)| {
            Parameter::zeros(&index.to_string(), shape.iter().product()).shape(shape)
        }))?;
        let slab = optimizer.gradient_slab()?;
        optimizer.step(slab.views())?;
        let footprint = optimizer.footprint();
        equal("the weights, in MiB", footprint.weights >> 20, 97)?;
        Ok(footprint.state + footprint.other)
    };
    let adafactor = bytes(Groups::new(Adafactor::new()))?;
    let adamw = bytes(Groups::new(AdamW::new()))?;
    ensure!(3 * adafactor < 2 * adamw, "Adafactor takes {adafactor} bytes, and AdamW {adamw}");
    bytes(Groups::new(Adafactor::new()).average(Optimizer::DEFAULT_GROUP, 0.9)).map(drop)
}

fn no_step_write_or_densification_reads(_: &Device) -> Result<()> {
    let device = offline::unreadable_device()?;
    refused(Buffer::zeros(&device, 1)?.read::<f32>(), "must not be read")?;
    super::waiting::work_that_never_waits(&device)
}

fn a_mask_is_split_with_its_scene(device: &Device) -> Result<()> {
    const ROWS: usize = 40_000;
    let weights = uniform(0, 2 * ROWS);
    let grad = uniform(1, 2 * ROWS);
    let settings = Settings::new().columns(0..2, Column::new().lr(0.01));
    let pairs: Vec<_> = uniform(2, 2 * ROWS).into_iter().map(|x| [x, x * x]).collect();
    let mask: Vec<_> = uniform(3, ROWS).into_iter().map(|x| u32::from(x > 0.0)).collect();
    for input in
        [Input::row_major(ROWS, &weights, &grad), Input::column_major(ROWS, &weights, &grad)]
    {
        let input = input.moments(&pairs).visible(&mask);
        let got = packed_adam_run(&smallest(device)?, &settings, 3, input)?;
        let want = packed_adam_run(device, &settings, 3, input)?;
        same_bits("the weights", &got.0, &want.0)?;
        same_bits("the moments", got.1.as_flattened(), want.1.as_flattened())?;
    }
    Ok(())
}

fn a_client_is_refused_wherever_its_backend_is(device: &Device) -> Result<()> {
    let own = Device::from_client(device.client().clone())?;
    // The emulator of Metal has that backend's name, and needs no feature of the library's.
    let is_emulated = own.to_string().starts_with(offline::METAL_ON_CPU);
    let is_known = match own.backend() {
        Some(backend) => backend.is_compiled() || is_emulated,
        None => crate::foreign::is_foreign(&own),
    };
    expect(is_known, || format!("{own} is {:?}", own.backend()))?;
    refused(offline::software_spirv_device(), "from_client: no device: vulkan: there is no GPU")?;
    Ok(())
}

fn muon_takes_the_plain_kernel_on_gfx1250(_: &Device) -> Result<()> {
    for (card, is_on_cores) in [("gfx1201", true), ("gfx1250", false)] {
        let (log, kernels) = std::sync::mpsc::channel();
        let device = offline::watched_amd_device(card, move |kernel| drop(log.send(kernel)))?;
        let mut optimizer = Optimizer::new(&device, Muon::new(), Options::new())?;
        optimizer.add([Parameter::zeros("w", 64 * 64).shape(&[64, 64])])?;
        optimizer.step([&Buffer::zeros(&device, 64 * 64)?])?;
        device.sync()?;
        let has_cores = kernels.try_iter().any(|kernel| kernel.contains("multiply_on_cores"));
        equal(&format!("whether {card} gets matrix instructions"), has_cores, is_on_cores)?;
    }
    Ok(())
}
