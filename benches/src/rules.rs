//! Every rule but Adam, on the shapes of real models.

use anyhow::{Result, ensure};
use cubestep::adapter::OptimizerExt;
use cubestep::{
    Adadelta, Adafactor, Adagrad, AdamW, Adamax, Adan, Buffer, Device, Lamb, Lion, NAdam,
    Optimizer, Parameter, RAdam, Recipe, RmsProp, Sgd,
};
use cubestep_tests::data::resnet50_shapes;

use crate::input;
use crate::model::{Mode, gpt2_shapes, gradients};
use crate::timing::{Row, Table};

/// Owned weights, and an allocation for each gradient, after one step. The weights start at 0 unless they are `random`.
pub fn stepped(
    device: &Device,
    recipe: &Recipe,
    shapes: &[Vec<usize>],
    random: bool,
) -> Result<(Optimizer, Vec<Buffer>)> {
    let mut optimizer = Optimizer::with_recipe(device, recipe)?;
    let tensors = || shapes.iter().enumerate().map(|(i, shape)| (i, shape, shape.iter().product()));
    optimizer
        .add(tensors().map(|(i, shape, len)| Parameter::zeros(&i.to_string(), len).shape(shape)))?;
    for (i, _, len) in tensors().filter(|_| random) {
        optimizer.write(&i.to_string(), "weights", 0, &input::values(2 * i, 0..len))?;
    }
    let grads = gradients(&optimizer, Mode::Plain)?;
    optimizer.step(&grads)?;
    Ok((optimizer, grads))
}

/// The suite checks these rules' numbers. Here it is enough that the step has moved the first
/// tensor's random weights, and has left them finite.
fn check_moved(optimizer: &Optimizer, name: &str) -> Result<()> {
    let before = input::values(0, 0..9000);
    let after = optimizer.read("0", "weights", 0..9000)?;
    ensure!(
        before.iter().zip(after).all(|(&before, after)| after.is_finite() && after != before),
        "{name} is wrong"
    );
    Ok(())
}

/// Every element-wise or surveyed rule on GPT-2.
pub fn each(device: &Device, table: &mut Table) -> Result<()> {
    // The bytes that an element must move. LAMB needs two passes, and Adafactor three.
    let rules = [
        ("sgd", Recipe::new(Sgd::new().momentum(0.9).nesterov(true).weight_decay(1e-4)), 20),
        ("rmsprop", Recipe::new(RmsProp::new()), 20),
        ("centered_rmsprop", Recipe::new(RmsProp::new().centered(true).momentum(0.9)), 36),
        ("adagrad", Recipe::new(Adagrad::new()), 20),
        ("adadelta", Recipe::new(Adadelta::new()), 28),
        ("adamax", Recipe::new(Adamax::new()), 28),
        ("nadam", Recipe::new(NAdam::new()), 28),
        ("radam", Recipe::new(RAdam::new()), 28),
        ("lion", Recipe::new(Lion::new().weight_decay(0.1)), 20),
        ("adan", Recipe::new(Adan::new()), 44),
        ("lamb", Recipe::new(Lamb::new()), 40),
        ("adafactor", Recipe::new(Adafactor::new()), 24),
        ("averaged_adamw", Recipe::new(AdamW::new()).average(Optimizer::DEFAULT_GROUP, 0.999), 36),
    ];
    let shapes = gpt2_shapes();
    for (name, recipe, bytes) in rules {
        let (mut optimizer, grads) = stepped(device, &recipe, &shapes, true)?;
        check_moved(&optimizer, name)?;
        let bytes = bytes * grads.iter().map(Buffer::len).sum::<usize>();
        table.push(Row::time(
            device,
            ("gpt2", &format!("{name}_step")),
            bytes,
            || optimizer.step(&grads),
            || device.sync(),
        )?);
        optimizer.sync()?;
    }
    Ok(())
}

/// Adafactor on filters, which have about as many rows and columns as elements. Every row counts
/// the 24 bytes that an element of a matrix moves, so the shares compare the times for each
/// element.
pub fn filters(device: &Device, table: &mut Table) -> Result<()> {
    let adafactor = Recipe::new(Adafactor::new());
    let resnet = resnet50_shapes();
    let webgpu = device.restricted(128 << 20, 7)?;
    for (name, recipe) in [("AdamW", &Recipe::new(AdamW::new())), ("Adafactor", &adafactor)] {
        let (optimizer, _grads) = stepped(&webgpu, recipe, &resnet, false)?;
        optimizer.sync()?;
        let mebibytes = |bytes: u64| bytes as f64 / f64::from(1 << 20);
        let footprint = optimizer.footprint();
        println!(
            "resnet50 within WebGPU's limits: {name} has {:.1} MiB of state and {:.1} of scratch",
            mebibytes(footprint.state),
            mebibytes(footprint.other)
        );
    }

    // Each of these has about 2^24 elements.
    let workloads = [
        ("matrix", vec![vec![2048, 2048]; 4]),
        ("filter_1x1", vec![vec![2048, 2048, 1, 1]; 4]),
        ("filter_3x3", vec![vec![1024, 456, 3, 3]; 4]),
        ("filter_7x7", vec![vec![512, 168, 7, 7]; 4]),
        ("filter_16x16", vec![vec![1024, 16, 16, 16]; 4]),
        ("filter_1", vec![vec![2048, 2048, 1]; 4]),
        ("filter_3", vec![vec![1024, 1368, 3]; 4]),
        ("resnet50", resnet),
    ];
    let mut of_matrix = None;
    for (workload, shapes) in workloads {
        let (mut optimizer, grads) = stepped(device, &adafactor, &shapes, true)?;
        check_moved(&optimizer, workload)?;
        let elements: usize = grads.iter().map(Buffer::len).sum();
        let row = Row::time(
            device,
            (workload, "adafactor_step"),
            24 * elements,
            || optimizer.step(&grads),
            || device.sync(),
        )?;
        optimizer.sync()?;
        let of_element = row.micros / elements as f64;
        let ratio = of_element / *of_matrix.get_or_insert(of_element);
        table.push(row);
        println!("{workload}: {ratio:.2} times a matrix's time for each element");
    }
    Ok(())
}
