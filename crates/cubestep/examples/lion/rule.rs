//! Lion (Chen et al., 2023):
//! `w -= lr * (sign(b1 * m + (1 - b1) * g) + decay * w)`, then `m = b2 * m + (1 - b2) * g`.

use cubestep::cubecl::{self, prelude::*};
use cubestep::{Code, ErrorKind, Rule, Update};

/// Lion's settings.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[allow(missing_docs)]
pub struct Lion {
    pub lr: f64,
    pub betas: (f64, f64),
    pub weight_decay: f64,
}

impl Rule for Lion {
    const NAME: &'static str = "lion";
    type Update = Self;

    fn state(&self) -> &'static [&'static str] {
        &["exp_avg"]
    }

    fn codes(&self) -> Option<&'static [Code]> {
        Some(&[Code::Signed])
    }

    fn lr_mut(&mut self) -> &mut f64 {
        &mut self.lr
    }

    fn coefficients(&self) -> Result<Vec<f64>, ErrorKind> {
        Ok(vec![1.0 - self.betas.0, 1.0 - self.betas.1, self.weight_decay])
    }
}

#[cube]
impl Update for Lion {
    fn apply<N: Size>(
        w: Vector<f32, N>,
        g: Vector<f32, N>,
        state: &mut Sequence<Vector<f32, N>>,
        lr: f32,
        k: &Sequence<f32>,
    ) -> Vector<f32, N> {
        let m = state[0];
        let zero = Vector::zeroed();
        let blend = m + Vector::new(k[0]) * (g - m);
        let sign = Vector::cast_from(blend.greater_than(&zero))
            - Vector::<f32, N>::cast_from(blend.less_than(&zero));
        state[0] = m + Vector::new(k[1]) * (g - m);
        w - Vector::new(lr) * (sign + Vector::new(k[2]) * w)
    }

    fn prepare(_k: &mut Sequence<f32>, _step: u32) {}
}
