//! The `packed` vectors.

use anyhow::Result;
use cubestep::packed::{self, Input, Settings};
use cubestep::{Device, packed_adam_run};
use serde::Deserialize;

use super::Vector;
use super::format::{Array, Final, Number};

#[derive(Deserialize)]
struct Column {
    lr: Number,
    grad_clip: Number,
    min: Number,
    max: Number,
}

#[derive(Deserialize)]
pub struct Scene {
    rows: usize,
    columns: Vec<Column>,
    betas: (Number, Number),
    eps: Number,
    max_update: Number,
    huge: Number,
    values: Array,
    grads: Vec<Array>,
}

impl Vector for Scene {
    type Expected = Final<Array>;
    type Got = Final<Vec<f32>>;

    fn run(&self, device: &Device) -> cubestep::Result<Self::Got> {
        let limit = |number: Number| Some(number.get());
        let mut settings =
            Settings::new().betas((self.betas.0.get(), self.betas.1.get())).eps(self.eps.get());
        settings = settings.max_update(limit(self.max_update)).huge(limit(self.huge));
        for (index, column) in self.columns.iter().enumerate() {
            let own = packed::Column::new().lr(column.lr.get()).grad_clip(limit(column.grad_clip));
            settings = settings
                .columns(index..index + 1, own.min(limit(column.min)).max(limit(column.max)));
        }
        let mut values = self.values.f32();
        let mut pairs = vec![[0.0; 2]; values.len()];
        for (step, grad) in (1..).zip(&self.grads) {
            let grad = grad.f32();
            let input = Input::column_major(self.rows, &values, &grad).moments(&pairs);
            (values, pairs) = packed_adam_run(device, &settings, step, input)?;
        }
        let (exp_avg, exp_avg_sq) = pairs.iter().map(|&[m, v]| (m, v)).unzip();
        Ok(Final { values, exp_avg, exp_avg_sq, step: 0 })
    }

    fn compare(got: Self::Got, want: Self::Expected, tolerance: f64) -> Result<()> {
        got.compare(&want, tolerance)
    }
}
