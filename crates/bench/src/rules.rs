//! Every rule but Adam, on the shapes of real models.

use anyhow::{Result, ensure};
use cubestep::{
    Adadelta, Adafactor, Adagrad, AdamW, Adamax, Adan, Buffer, Device, Groups, Lamb, Lion, Muon,
    NAdam, Optimizer, Options, Parameter, RAdam, RmsProp, Sgd,
};
use cubestep_tests::compare::close_in_norm;
use cubestep_tests::data::resnet50_shapes;
use cubestep_tests::oracle::widen;

use crate::input;
use crate::model::{Mode, gpt2_shapes, gradients};
use crate::timing::{Row, Table};

/// Owned weights, and an allocation for each gradient, after one step. The weights start at 0 unless they are `random`.
fn stepped(
    device: &Device,
    groups: &Groups,
    shapes: &[Vec<usize>],
    random: bool,
) -> Result<(Optimizer, Vec<Buffer>)> {
    let mut optimizer = Optimizer::with_groups(device, groups, Options::new())?;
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
        ("sgd", Groups::new(Sgd::new().momentum(0.9).nesterov(true).weight_decay(1e-4)), 20),
        ("rmsprop", Groups::new(RmsProp::new()), 20),
        ("centered_rmsprop", Groups::new(RmsProp::new().centered(true).momentum(0.9)), 36),
        ("adagrad", Groups::new(Adagrad::new()), 20),
        ("adadelta", Groups::new(Adadelta::new()), 28),
        ("adamax", Groups::new(Adamax::new()), 28),
        ("nadam", Groups::new(NAdam::new()), 28),
        ("radam", Groups::new(RAdam::new()), 28),
        ("lion", Groups::new(Lion::new().weight_decay(0.1)), 20),
        ("adan", Groups::new(Adan::new()), 44),
        ("lamb", Groups::new(Lamb::new()), 40),
        ("adafactor", Groups::new(Adafactor::new()), 24),
        ("averaged_adamw", Groups::new(AdamW::new()).average(Optimizer::DEFAULT_GROUP, 0.999), 36),
    ];
    let shapes = gpt2_shapes();
    for (name, groups, bytes) in rules {
        let (mut optimizer, grads) = stepped(device, &groups, &shapes, true)?;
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
    let adafactor = Groups::new(Adafactor::new());
    let resnet = resnet50_shapes();
    let webgpu = device.restricted(128 << 20, 7)?;
    for (name, groups) in [("AdamW", &Groups::new(AdamW::new())), ("Adafactor", &adafactor)] {
        let (optimizer, _grads) = stepped(&webgpu, groups, &resnet, false)?;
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

/// Muon on the matrices of three models. Its arithmetic bounds it, so its share is small.
pub fn muon(device: &Device, table: &mut Table) -> Result<()> {
    const D: usize = 768;
    let llama = [
        [2048, 2048],
        [512, 2048],
        [512, 2048],
        [2048, 2048],
        [8192, 2048],
        [8192, 2048],
        [2048, 8192],
    ];
    let workloads: [(_, &[[usize; 2]], _); 3] = [
        ("gpt2_matrices", &[[3 * D, D], [D, D], [4 * D, D], [D, 4 * D]], 12),
        ("lora_matrices", &[[16, 4096], [4096, 16]], 224),
        ("llama1b_matrices", &llama, 16),
    ];
    for (workload, layer, layers) in workloads {
        let shapes: Vec<_> = layer.repeat(layers).into_iter().map(Vec::from).collect();
        let (mut optimizer, grads) = stepped(device, &Groups::new(Muon::new()), &shapes, false)?;
        // The suite holds the iteration in f32 to the oracle, which would take minutes on these matrices.
        let in_f32 = Groups::new(Muon::new().matrix_instructions(false));
        let (exact, _) = stepped(device, &in_f32, &shapes[..layer.len()], false)?;
        for (got, want) in optimizer.parts().iter().zip(exact.parts()) {
            close_in_norm(workload, &got.weights().read()?, &widen(&want.weights().read()?), 0.05)?;
        }
        let (bytes, recording) =
            (20 * grads.iter().map(Buffer::len).sum::<usize>(), optimizer.record(&grads)?);
        table.push(Row::time(
            device,
            (workload, "muon_step"),
            bytes,
            || optimizer.step(&grads),
            || device.sync(),
        )?);
        table.push(Row::time(
            device,
            (workload, "muon_graph_step"),
            bytes,
            || optimizer.replay(&recording),
            || device.sync(),
        )?);
        println!("{workload}: {} MiB of scratch memory", optimizer.footprint().other >> 20);
        optimizer.sync()?;
    }
    Ok(())
}
