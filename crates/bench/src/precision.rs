//! GPT-2's step with fewer bytes.

use anyhow::Result;
use cubestep::{AdamW, Buffer, Device, Optimizer, Options, Parameter};
use cubestep_examples::choice::{Choice, Method, Moments, Weights};
use cubestep_tests::compare::relatively_close;
use cubestep_tests::halves::{rounded, spacing};
use cubestep_tests::oracle::{self, Tensor};

use crate::input::{self, ends};
use crate::model::gpt2;
use crate::timing::{Row, Table};

/// The two choices that move the fewest bytes, plain and clipped.
pub fn narrow(device: &Device, table: &mut Table) -> Result<()> {
    let half = |moments| Choice { weights: Weights::Bf16, moments, rounding: Method::Stochastic };
    measure(device, table, "narrow", [Moments::Bf16, Moments::Block8].map(half), &[false, true])
}

/// Each choice, or `only` some.
pub fn each(device: &Device, table: &mut Table, only: &[Choice]) -> Result<()> {
    measure(
        device,
        table,
        "precisions",
        Choice::all().filter(|choice| only.is_empty() || only.contains(choice)),
        &[false],
    )
}

/// The bytes that an element must move, without the headers of 8-bit blocks.
fn bytes_moved(choice: Choice, clipped: bool) -> usize {
    let moment = match choice.moments {
        Moments::F32 => 4,
        Moments::Bf16 => 2,
        Moments::Block8 => 1,
    };
    let master = choice.weights != Weights::F32 && choice.rounding == Method::Master;
    (3 + usize::from(clipped)) * choice.dtype().size() + 4 * moment + 8 * usize::from(master)
}

fn measure(
    device: &Device,
    table: &mut Table,
    workload: &str,
    choices: impl IntoIterator<Item = Choice>,
    clipping: &[bool],
) -> Result<()> {
    let (lengths, choices) = (gpt2(), choices.into_iter().collect::<Vec<_>>());
    let weights: Vec<_> =
        lengths.iter().enumerate().map(|(i, &len)| input::values(2 * i, 0..len)).collect();
    for of_one_type in choices.chunk_by(|a, b| a.weights == b.weights) {
        let mut grads = Vec::new();
        for (&choice, &clipped) in of_one_type
            .iter()
            .flat_map(|choice| clipping.iter().map(move |clipped| (choice, clipped)))
        {
            let options = Options::new().precision(choice.precision());
            let options = if clipped { options.max_grad_norm(1.0) } else { options };
            let mut optimizer = Optimizer::new(device, RULE, options)?;
            let tensors = weights.iter().enumerate();
            optimizer.add(tensors.map(|(i, values)| {
                Parameter::owned(&i.to_string(), values).dtype(choice.dtype())
            }))?;
            if grads.is_empty() {
                grads = gradients(&optimizer, choice)?;
            }
            check_step(&mut optimizer, &grads, choice, &lengths)?;

            let last = optimizer.parts()[grads.len() - 1].weights().clone();
            let op = format!("{choice}_{}step", if clipped { "clip_" } else { "" });
            let bytes = bytes_moved(choice, clipped) * lengths.iter().sum::<usize>();
            table.push(Row::time(
                device,
                (workload, &op),
                bytes,
                || optimizer.step(&grads),
                || last.sync(),
            )?);
            optimizer.sync()?;
        }
    }
    Ok(())
}

/// A rate so high that a step is far above the spacing of bf16.
const RULE: AdamW = AdamW::new().lr(0.1);

fn gradients(optimizer: &Optimizer, choice: Choice) -> Result<Vec<Buffer>> {
    let grads = optimizer.parts().iter().map(|part| {
        let values = input::values(2 * part.name().parse::<usize>()? + 1, part.range());
        Ok(Buffer::from_f32(optimizer.device(), choice.dtype(), &values)?)
    });
    grads.collect()
}

/// Takes a step, after which the first, middle and last tensors are within a spacing of the oracle.
fn check_step(
    optimizer: &mut Optimizer,
    grads: &[Buffer],
    choice: Choice,
    lengths: &[usize],
) -> Result<()> {
    let places =
        [0, lengths.len() / 2, lengths.len() - 1].map(|i| ends(lengths[i]).map(|range| (i, range)));
    let places = places.as_flattened().iter();
    let before =
        places.clone().map(|(i, range)| optimizer.read(&i.to_string(), "weights", range.clone()));
    let before = before.collect::<Result<Vec<_>, _>>()?;
    optimizer.step(grads)?;
    let clip_factor =
        optimizer.report()?.norm.map_or(1.0, |norm| oracle::clip_factor(norm.into(), 1.0));
    let of_moments = match choice.moments {
        Moments::F32 => 0.0,
        Moments::Bf16 => spacing(cubestep::DType::Bf16),
        Moments::Block8 => 0.125,
    };
    for ((i, range), before) in places.zip(before) {
        let mut want = Tensor::new(&before);
        want.advance(
            &RULE.into(),
            &rounded(choice.dtype(), &input::values(2 * i + 1, range.clone())),
            clip_factor,
        );
        for (array, want, spacing) in [
            ("weights", want.weights, spacing(choice.dtype())),
            ("exp_avg", want.exp_avg, of_moments),
            ("exp_avg_sq", want.exp_avg_sq, of_moments),
        ] {
            let got = optimizer.read(&i.to_string(), array, range.clone())?;
            relatively_close(array, &got, &want, spacing + 5e-6)?;
        }
    }
    Ok(())
}
