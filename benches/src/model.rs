//! The step of a whole model.

use anyhow::Result;
use cubestep::{AdamW, Buffer, Device, Optimizer, Options, Parameter, Recording, Rule};
use cubestep_tests::compare::close;
use cubestep_tests::foreign::by_pointer;
use cubestep_tests::oracle::{self, Tensor};

use crate::input::{self, ends};
use crate::timing::{Row, Table};

/// The shapes of GPT-2 small's tensors.
pub fn gpt2_shapes() -> Vec<Vec<usize>> {
    const D: usize = 768;
    let (norm, linear) =
        ([vec![D], vec![D]], |outputs, inputs| [vec![outputs, inputs], vec![outputs]]);
    let block = [
        norm.clone(),
        linear(3 * D, D),
        linear(D, D),
        norm.clone(),
        linear(4 * D, D),
        linear(D, 4 * D),
    ]
    .concat();
    [vec![vec![50_257, D], vec![1024, D]], vec![block; 12].concat(), norm.into()].concat()
}

/// The lengths of GPT-2 small's tensors.
pub fn gpt2() -> Vec<usize> {
    gpt2_shapes().iter().map(|shape| shape.iter().product()).collect()
}

/// How the buffers lie.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// Owned weights, and an allocation for each gradient.
    Plain,
    /// Gradients in one slab.
    Slab,
    /// An allocation for each tensor's weights too, as PyTorch has them.
    Adopted,
}

/// Tensor `i` has the weights of seed `2 * i`, and the gradient of the next.
pub fn build(
    device: &Device,
    rule: impl Rule,
    lengths: &[usize],
    mode: Mode,
    options: Options,
) -> Result<Optimizer> {
    let mut optimizer = Optimizer::new(device, rule, options)?;
    let names = || (0..lengths.len()).map(|i| (i, i.to_string()));
    if mode == Mode::Adopted {
        let tensors = names().map(|(i, name)| {
            Ok(Parameter::adopted(&name, &input::upload(device, 2 * i, 0..lengths[i])?))
        });
        optimizer.add(tensors.collect::<Result<Vec<_>>>()?)?;
    } else {
        optimizer.add(names().map(|(i, name)| Parameter::zeros(&name, lengths[i])))?;
        for (i, name) in names() {
            optimizer.write(&name, "weights", 0, &input::values(2 * i, 0..lengths[i]))?;
        }
    }
    Ok(optimizer)
}

pub fn gradients(optimizer: &Optimizer, mode: Mode) -> Result<Vec<Buffer>> {
    let parts = optimizer.parts();
    let buffers = match mode {
        Mode::Slab => optimizer.gradient_slab()?.views().to_vec(),
        _ => parts
            .iter()
            .map(|part| Buffer::zeros(optimizer.device(), part.range().len()))
            .collect::<Result<_, _>>()?,
    };
    for (part, buffer) in parts.iter().zip(&buffers) {
        buffer.write(&input::values(2 * part.name().parse::<usize>()? + 1, part.range()))?;
    }
    Ok(buffers)
}

/// After one step, the first, middle and last tensors match the oracle.
fn check(optimizer: &Optimizer, lengths: &[usize], grad_scale: f64) -> Result<()> {
    for i in [0, lengths.len() / 2, lengths.len() - 1] {
        for range in ends(lengths[i]) {
            let mut want = Tensor::new(&input::values(2 * i, range.clone()));
            want.advance(
                &AdamW::new().into(),
                &input::values(2 * i + 1, range.clone()),
                grad_scale,
            );
            for (array, want) in [
                ("weights", want.weights),
                ("exp_avg", want.exp_avg),
                ("exp_avg_sq", want.exp_avg_sq),
            ] {
                close(array, &optimizer.read(&i.to_string(), array, range.clone())?, &want, 5e-6)?;
            }
        }
    }
    Ok(())
}

pub fn measure(
    device: &Device,
    table: &mut Table,
    workload: &str,
    lengths: &[usize],
) -> Result<()> {
    let elements: usize = lengths.iter().sum();
    let sums = lengths
        .iter()
        .enumerate()
        .map(|(i, &len)| oracle::sumsq(&input::values(2 * i + 1, 0..len)));
    let clip_factor = oracle::clip_factor(sums.sum::<f64>().sqrt(), 1.0);
    let steps = [
        ("step", Options::new(), 1.0, 28),
        ("clip_step", Options::new().max_grad_norm(1.0), clip_factor, 32),
    ];
    let rows = [
        ("", Mode::Plain, false),
        ("graph_", Mode::Plain, true),
        ("assuming_graph_", Mode::Plain, true),
        ("slab_", Mode::Slab, false),
        ("slab_graph_", Mode::Slab, true),
        ("adopted_", Mode::Adopted, false),
    ];
    for (prefix, mode, recorded) in rows {
        if mode == Mode::Adopted
            && lengths.iter().any(|&len| 4 * len as u64 > device.max_buffer_bytes())
        {
            println!(
                "{workload}: a tensor is larger than one buffer here, so its weights cannot be adopted"
            );
            continue;
        }
        for (op, options, grad_scale, bytes) in steps {
            let mut optimizer = build(device, AdamW::new(), lengths, mode, options)?;
            let grads = gradients(&optimizer, mode)?;
            let recording = recorded.then(|| optimizer.record(&grads)).transpose()?;
            let recording = match prefix {
                "assuming_graph_" => recording.map(Recording::assume_inputs_are_written),
                _ => recording,
            };
            let step = |optimizer: &mut Optimizer| match &recording {
                Some(recording) => optimizer.replay(recording),
                None => optimizer.step(&grads),
            };
            step(&mut optimizer)?;
            check(&optimizer, lengths, grad_scale)?;
            let last = optimizer.parts()[optimizer.parts().len() - 1].weights().clone();
            let name = (workload, &*format!("{prefix}{op}"));
            table.push(Row::time(
                device,
                name,
                bytes * elements,
                || step(&mut optimizer),
                || last.sync(),
            )?);
            optimizer.sync()?;
        }
    }
    if lengths.iter().all(|&len| 4 * len as u64 <= device.max_buffer_bytes()) {
        table.push(time_lent(device, workload, lengths)?);
    }
    Ok(())
}

/// A buffer of the same memory that knows nothing of `buffer`, as an adapter makes for each of a framework's tensors.
fn taken_anew(buffer: &Buffer) -> Result<Buffer> {
    if buffer.device().backend().is_none() {
        // SAFETY: the caller's buffer outlives the step.
        return unsafe { by_pointer(buffer.clone()) };
    }
    let handle = buffer.handle().0.clone();
    Ok(Buffer::adopt(buffer.device(), handle, buffer.dtype(), &[buffer.len()], &[1])?)
}

/// A step as an adapter takes it: it lends all weights and gradients, and the gradients lie elsewhere than last time.
fn time_lent(device: &Device, workload: &str, lengths: &[usize]) -> Result<Row> {
    let mut optimizer = Optimizer::new(device, AdamW::new(), Options::new())?;
    let tensors = || lengths.iter().enumerate();
    optimizer.add(tensors().map(|(i, &len)| Parameter::lent(&i.to_string(), len)))?;
    let weights = tensors().map(|(i, &len)| input::upload(device, 2 * i, 0..len));
    let weights = weights.collect::<Result<Vec<_>, _>>()?;
    let mut grads = [gradients(&optimizer, Mode::Plain)?, gradients(&optimizer, Mode::Plain)?];
    let mut step = || -> Result<()> {
        grads.swap(0, 1);
        let pairs = weights.iter().zip(&grads[0]);
        let pairs = pairs.map(|(own, grad)| Ok((taken_anew(own)?, taken_anew(grad)?)));
        let pairs = pairs.collect::<Result<Vec<_>>>()?;
        Ok(optimizer.step_lent(pairs.iter().map(|(own, grad)| Some((own, grad))))?)
    };
    step()?;
    let last = lengths.len() - 1;
    for range in ends(lengths[last]) {
        let mut want = Tensor::new(&input::values(2 * last, range.clone()));
        want.advance(&AdamW::new().into(), &input::values(2 * last + 1, range.clone()), 1.0);
        close("weights", &weights[last].slice(range)?.read::<f32>()?, &want.weights, 5e-6)?;
    }
    let bytes = 28 * lengths.iter().sum::<usize>();
    Row::time(device, (workload, "lent_step"), bytes, step, || device.sync())
}
