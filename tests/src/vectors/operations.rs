//! The vectors of single operations: `adam`, `sumsq` and `divide`.

use anyhow::{Result, ensure};
use cubestep::{Buffer, Device, Moments};
use serde::Deserialize;

use super::Vector;
use super::format::{Array, Final, Group, Number, Step, Tensor};
use crate::compare::relatively_close;

#[derive(Deserialize)]
pub struct Adam {
    groups: [Group; 1],
    tensors: [Tensor; 1],
    steps: Vec<Step>,
}

#[derive(Deserialize)]
pub struct OneTensor {
    tensors: [Final<Array>; 1],
}

impl Vector for Adam {
    type Expected = OneTensor;
    type Got = Final<Vec<f32>>;

    fn validate(&self) -> Result<()> {
        ensure!(self.steps.iter().all(|step| step.grads.len() == 1), "a step needs one gradient");
        Ok(())
    }

    fn run(&self, device: &Device) -> cubestep::Result<Self::Got> {
        let ([tensor], mut settings) = (&self.tensors, self.groups[0].settings());
        let mut values = tensor.values.f32();
        let mut count = tensor.step;
        let start = |array: &Option<Array>| {
            array.as_ref().map_or_else(|| vec![0.0; values.len()], Array::f32)
        };
        let mut moments = Moments::new(start(&tensor.exp_avg), start(&tensor.exp_avg_sq));
        moments.max_exp_avg_sq = settings.of.amsgrad.then(|| start(&tensor.max_exp_avg_sq));
        for step in &self.steps {
            settings.of.lr = step.lr.first().map_or(settings.of.lr, |lr| lr.get());
            let Some(grad) = &step.grads[0] else { continue };
            count += 1;
            let step = cubestep::Step::number(count);
            let grad = grad.f32();
            (values, moments) = match settings.decoupled {
                true => cubestep::adamw_run(device, &settings.of, &step, &values, &grad, &moments)?,
                false => {
                    cubestep::adam_run(device, &settings.adam(), &step, &values, &grad, &moments)?
                }
            };
        }
        Ok(Final { values, exp_avg: moments.exp_avg, exp_avg_sq: moments.exp_avg_sq, step: count })
    }

    fn compare(got: Self::Got, want: OneTensor, tolerance: f64) -> Result<()> {
        got.compare(&want.tensors[0], tolerance)
    }
}

#[derive(Deserialize)]
pub struct Sumsq {
    x: Array,
}

#[derive(Deserialize)]
pub struct Norm {
    norm: Number,
}

impl Vector for Sumsq {
    type Expected = Norm;
    /// The helper's norm and, where one buffer holds the input, the device's.
    type Got = Vec<f32>;

    fn run(&self, device: &Device) -> cubestep::Result<Vec<f32>> {
        let x = self.x.f32();
        let mut norms = vec![cubestep::sumsq_run(device, &x, 1)?.norm];
        if size_of_val(&x[..]) as u64 <= device.max_buffer_bytes() {
            let out = Buffer::zeros(device, 1)?;
            cubestep::norm(&Buffer::from_slice(device, &x)?, &out)?;
            norms.extend(out.read::<f32>()?);
        }
        Ok(norms)
    }

    fn compare(got: Vec<f32>, want: Norm, tolerance: f64) -> Result<()> {
        relatively_close("norm", &got, &vec![want.norm.get(); got.len()], tolerance)
    }
}

#[derive(Deserialize)]
pub struct Divide {
    a: Array,
    b: Array,
    dy: Array,
}

#[derive(Deserialize)]
pub struct Quotient<A> {
    y: A,
    da: A,
    db: A,
}

impl Vector for Divide {
    type Expected = Quotient<Array>;
    type Got = Quotient<Vec<f32>>;

    fn run(&self, device: &Device) -> cubestep::Result<Self::Got> {
        let (a, b) = (self.a.f32(), self.b.f32());
        let y = cubestep::divide_run(device, &a, &b)?;
        let (da, db) = cubestep::divide_backward_run(device, &a, &b, &self.dy.f32())?;
        Ok(Quotient { y, da, db })
    }

    fn compare(got: Self::Got, want: Self::Expected, tolerance: f64) -> Result<()> {
        relatively_close("y", &got.y, &want.y.f64(), tolerance)?;
        relatively_close("da", &got.da, &want.da.f64(), tolerance)?;
        relatively_close("db", &got.db, &want.db.f64(), tolerance)
    }
}
