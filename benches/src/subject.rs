//! A model whose random weights and gradients are made on the device, so that it may be larger than the host's memory.

use crate::choice::{Choice, Method, Moments, Weights};
use anyhow::Result;
use cubestep::{AdamW, Buffer, Device, Optimizer, Options, Parameter};
use cubestep_tests::compare::relatively_close;
use cubestep_tests::halves::spacing;
use cubestep_tests::oracle::{self, Tensor};

use crate::input::{self, ends};

/// bf16 weights and gradients with stochastic rounding.
pub const fn narrow(moments: Moments) -> Choice {
    Choice { weights: Weights::Bf16, moments, rounding: Method::Stochastic, state_on_host: false }
}

/// A rate so high that a step is far above the spacing of bf16.
const RULE: AdamW = AdamW::new().lr(0.1);

/// Owned weights, and an allocation for each gradient.
pub struct Subject {
    pub optimizer: Optimizer,
    pub grads: Vec<Buffer>,
    /// What a step must move, without the headers of 8-bit blocks.
    pub bytes: usize,
    choice: Choice,
}

impl Subject {
    pub fn new(device: &Device, lengths: &[usize], choice: Choice, clipped: bool) -> Result<Self> {
        let options = Options::new().precision(choice.precision());
        let dtype = choice.dtype();
        let options = if clipped { options.max_grad_norm(1.0) } else { options };
        let mut optimizer = Optimizer::new(device, RULE, options)?;
        let tensors = lengths.iter().enumerate();
        optimizer
            .add(tensors.map(|(i, &len)| Parameter::zeros(&i.to_string(), len).dtype(dtype)))?;

        // Each array gets quotients of two runs of a random pool.
        const RUN: usize = 1 << 22;
        let pool = Buffer::from_f32(device, dtype, &input::values(0, 0..2 * RUN))?;
        let mut runs = (0..).map(|run: usize| run * 7919 * 64 % RUN);
        let mut fill = |buffer: &Buffer| {
            (0..buffer.len()).step_by(RUN).try_for_each(|start| {
                let len = RUN.min(buffer.len() - start);
                let mut run = || runs.next().map_or(0..len, |start| start..start + len);
                cubestep::divide(
                    &pool.slice(run())?,
                    &pool.slice(run())?,
                    &buffer.slice(start..start + len)?,
                )
            })
        };
        let grads = optimizer.parts().iter().map(|part| {
            let len = part.range().len();
            let words = Buffer::zeros(device, (len * dtype.size()).div_ceil(4))?;
            let grad = Buffer::adopt(device, words.handle().0.clone(), dtype, &[len], &[1])?;
            fill(part.weights()).and_then(|()| fill(&grad)).map(|()| grad)
        });
        let grads = grads.collect::<Result<_, _>>()?;

        let moment = match choice.moments {
            Moments::F32 => 4,
            Moments::Bf16 => 2,
            Moments::Block8 => 1,
        };
        let master = match choice.rounding {
            _ if choice.weights == Weights::F32 => 0,
            Method::Stochastic => 0,
            Method::Master => 4,
            Method::Split => 2,
            Method::Split8 => 1,
        };
        let each = (3 + usize::from(clipped)) * dtype.size() + 4 * moment + 2 * master;
        Ok(Self { optimizer, grads, bytes: each * lengths.iter().sum::<usize>(), choice })
    }

    pub fn step(&mut self) -> cubestep::Result<()> {
        self.optimizer.step(&self.grads)
    }

    /// Takes the first step, after which the first, middle and last parts are within a spacing of the oracle.
    pub fn check_step(&mut self) -> Result<()> {
        let last = self.grads.len() - 1;
        let mut places = Vec::new();
        for index in [0, last / 2, last] {
            let part = &self.optimizer.parts()[index];
            let grad = &self.grads[index];
            for range in ends(grad.len()) {
                let within = part.range().start + range.start..part.range().start + range.end;
                let before = part.weights().slice(range.clone())?.read_f32()?;
                places.push((
                    part.name().to_owned(),
                    within,
                    before,
                    grad.slice(range)?.read_f32()?,
                ));
            }
        }
        self.step()?;
        let norm = self.optimizer.summary()?.wait()?.norm;
        let clip_factor = norm.map_or(1.0, |norm| oracle::clip_factor(norm.into(), 1.0));
        let of_moments = match self.choice.moments {
            Moments::F32 => 0.0,
            Moments::Bf16 => spacing(cubestep::DType::Bf16),
            Moments::Block8 => 0.125,
        };
        for (name, range, before, grad) in places {
            let mut want = Tensor::new(&before);
            want.advance(&RULE.into(), &grad, clip_factor);
            for (array, want, spacing) in [
                ("weights", want.weights, spacing(self.choice.dtype())),
                ("exp_avg", want.exp_avg, of_moments),
                ("exp_avg_sq", want.exp_avg_sq, of_moments),
            ] {
                let got = self.optimizer.read(&name, array, range.clone())?;
                relatively_close(array, &got, &want, spacing + 5e-6)?;
            }
        }
        Ok(())
    }
}
