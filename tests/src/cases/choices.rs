//! The choices of precision that the cases go through, and what each may do to a number.

use anyhow::{Context, Result};
use cubestep::{
    Buffer, DType, Device, MomentType, Optimizer, Options, Parameter, Precision, Rounding,
};

use super::model::{default_settings, name};
use crate::compare::{close, expect, same_bits};
use crate::data::uniform;
use crate::halves::{rounded, spacing};
use crate::oracle::Tensor;

/// Lengths with a partial block, a partial burst, an odd end and several tiles.
pub const LENGTHS: [usize; 5] = [9001, 1, 0, 768, 4096];

#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub weights: DType,
    pub grad: DType,
    pub moments: MomentType,
    pub rounding: Rounding,
}

const fn choice(weights: DType, grad: DType, moments: MomentType, rounding: Rounding) -> Choice {
    Choice { weights, grad, moments, rounding }
}

pub const PLAIN: Choice = choice(DType::F32, DType::F32, MomentType::F32, Rounding::Stochastic);
pub const MASTER: Choice =
    choice(DType::Bf16, DType::Bf16, MomentType::F32, Rounding::MasterWeights);
pub const HALF: Choice = choice(DType::Bf16, DType::Bf16, MomentType::Bf16, Rounding::Stochastic);
pub const LEAST: Choice = Choice { moments: MomentType::Block8, ..HALF };

/// Each type of weights with each rounding, and each type of gradients and of moments at least twice.
pub const CHOICES: [Choice; 6] = [
    MASTER,
    HALF,
    LEAST,
    choice(DType::F16, DType::F16, MomentType::Block8, Rounding::MasterWeights),
    choice(DType::F16, DType::F32, MomentType::Bf16, Rounding::Stochastic),
    Choice { moments: MomentType::Block8, ..PLAIN },
];

/// Runs `case` for each choice.
pub fn for_each(case: impl Fn(Choice) -> Result<()>) -> Result<()> {
    CHOICES.into_iter().try_for_each(|choice| case(choice).with_context(|| format!("{choice:?}")))
}

impl Choice {
    pub fn precision(self) -> Precision {
        Precision::new().moments(self.moments).rounding(self.rounding).f32_below(0)
    }

    pub fn empty(self, device: &Device, options: Options) -> Result<Optimizer> {
        Ok(Optimizer::new(device, default_settings(), options.precision(self.precision()))?)
    }

    /// An optimizer that owns tensors of `lengths`.
    pub fn build(self, device: &Device, options: Options, lengths: &[usize]) -> Result<Optimizer> {
        let mut optimizer = self.empty(device, options)?;
        let weights: Vec<_> = (0..).zip(lengths).map(|(i, &len)| uniform(i, len)).collect();
        let tensors = weights.iter().enumerate();
        optimizer.add(
            tensors.map(|(i, values)| Parameter::owned(&name(i), values).dtype(self.weights)),
        )?;
        Ok(optimizer)
    }

    /// A gradient for each part, which depends on `seed`, on its tensor's name and on the element alone.
    pub fn grads(self, optimizer: &Optimizer, seed: u64) -> Result<Vec<Buffer>> {
        let grads = optimizer.parts().iter().map(|part| {
            let seed = 1000 * (seed + 1) + u64::from(part.name().as_bytes()[1]);
            Buffer::from_f32(
                optimizer.device(),
                self.grad,
                &uniform(seed, part.range().end)[part.range()],
            )
        });
        Ok(grads.collect::<Result<_, _>>()?)
    }

    pub fn train(self, optimizer: &mut Optimizer, seeds: std::ops::Range<u64>) -> Result<()> {
        seeds.into_iter().try_for_each(|seed| Ok(optimizer.step(&self.grads(optimizer, seed)?)?))
    }

    /// Takes a step, in which each number must go to a neighbour of what the oracle makes of the state.
    pub fn checked_step(
        self,
        optimizer: &mut Optimizer,
        grads: &[Buffer],
        scale: f64,
    ) -> Result<()> {
        let mut wanted = Vec::new();
        for (part, grad) in optimizer.parts().iter().zip(grads) {
            let [w, m, v] = ["weights", "exp_avg", "exp_avg_sq"]
                .map(|array| optimizer.read(part.name(), array, ..));
            let mut want = Tensor::with_moments(&w?, &m?, &v?);
            want.step = optimizer.step_count(part.name())?.into();
            want.advance(&default_settings().into(), &grad.read_f32()?, scale);
            wanted.push(want);
        }
        optimizer.step(grads)?;
        optimizer.parts().iter().zip(wanted).try_for_each(|(part, want)| {
            let get = |array| optimizer.read(part.name(), array, ..);
            let weights = get("weights")?;
            let dtype = part.weights().dtype();
            same_bits("the buffer", &part.weights().read_f32()?, &rounded(dtype, &weights))?;
            let of_weights =
                if self.rounding == Rounding::Stochastic { spacing(dtype) } else { 0.0 };
            let (of_moments, window) = match self.moments {
                MomentType::Block8 => (0.125, 2f64.powi(-13)),
                MomentType::Bf16 => (spacing(DType::Bf16), 0.0),
                _ => (0.0, 0.0),
            };
            neighbours("weights", &weights, &want.weights, of_weights, 0.0)?;
            neighbours("exp_avg", &get("exp_avg")?, &want.exp_avg, of_moments, window)?;
            neighbours("exp_avg_sq", &get("exp_avg_sq")?, &want.exp_avg_sq, of_moments, 0.0)
        })
    }
}

/// Each of `got` is within one relative `spacing` of `want`, or within `window` of the largest, and the
/// errors have no bias.
fn neighbours(name: &str, got: &[f32], want: &[f64], spacing: f64, window: f64) -> Result<()> {
    if spacing == 0.0 {
        return close(name, got, want, 5e-6);
    }
    let slack = (window + 5e-6) * want.iter().fold(0.0, |top: f64, want| top.max(want.abs()));
    let mut bias = 0.0;
    for (i, (&got, &want)) in got.iter().zip(want).enumerate() {
        let error = (f64::from(got) - want) * want.signum() / (spacing * want.abs() + slack);
        expect(error.abs() <= 1.0, || format!("{name}[{i}] is {got:e}, not {want:e}"))?;
        bias += error;
    }
    // Each term has a deviation of at most a half, so this is five of their sum's.
    expect(bias.abs() <= 2.5 * (got.len() as f64).sqrt(), || format!("{name} has a bias of {bias}"))
}
