//! Random input for the gated delta rule, and its solution in f64.

use anyhow::Result;
use cubestep::{Buffer, Device};

use super::{Inputs, Shape, gated_delta};

/// One call's input, on the host.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Problem {
    pub shape: Shape,
    pub inputs: Inputs<Vec<f32>>,
    pub state: Vec<f32>,
}

/// `y`, and the last state.
pub type Solution<T> = [Vec<T>; 2];

impl Problem {
    /// Unit keys, and gates of which some lie outside (0, 1).
    pub fn random(shape: Shape, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut draw = |len: usize, low: f32, high: f32| -> Vec<f32> {
            (0..len).map(|_| low + (high - low) * rng.f32()).collect()
        };
        let keys = shape.batch * shape.steps * shape.key_heads * shape.key_dim;
        let gates = shape.batch * shape.steps * shape.value_heads;
        let mut k = draw(keys, -1.0, 1.0);
        for key in k.chunks_mut(shape.key_dim) {
            let norm = key.iter().map(|x| x * x).sum::<f32>().sqrt();
            key.iter_mut().for_each(|x| *x /= norm);
        }
        let (q, v) = (draw(keys, -1.0, 1.0), draw(gates * shape.value_dim, -1.0, 1.0));
        let inputs = Inputs { q, k, v, g: draw(gates, -0.2, 1.2), beta: draw(gates, -0.2, 1.5) };
        Self {
            shape,
            inputs,
            state: draw(
                shape.batch * shape.value_heads * shape.value_dim * shape.key_dim,
                -0.5,
                0.5,
            ),
        }
    }

    /// The inputs, the state and room for `y`, on `device`.
    pub fn upload(&self, device: &Device) -> Result<(Inputs<Buffer>, Buffer, Buffer)> {
        let (Inputs { q, k, v, g, beta }, up) =
            (&self.inputs, |values| Buffer::from_slice::<f32>(device, values));
        let inputs = Inputs { q: up(q)?, k: up(k)?, v: up(v)?, g: up(g)?, beta: up(beta)? };
        Ok((inputs, up(&self.state)?, Buffer::filled(device, v.len(), f32::NAN)?))
    }

    /// The kernel's solution.
    pub fn solve(&self, device: &Device) -> Result<Solution<f32>> {
        let (inputs, state, y) = self.upload(device)?;
        gated_delta(self.shape, &inputs, &state, &y)?;
        Ok([y.read()?, state.read()?])
    }

    /// The formula's solution.
    pub fn oracle(&self) -> Solution<f64> {
        let (Shape { steps, key_heads, value_heads, key_dim, value_dim, .. }, x) =
            (self.shape, &self.inputs);
        let mut state: Vec<f64> = self.state.iter().map(|&s| s.into()).collect();
        let mut y = vec![f64::NAN; x.v.len()];
        let dot = |row: &[f64], with: &[f32]| {
            row.iter().zip(with).map(|(s, &x)| s * f64::from(x)).sum::<f64>()
        };
        for gate in 0..x.g.len() {
            let time = gate / value_heads;
            let head = gate % value_heads;
            let keys = (time * key_heads + head / (value_heads / key_heads)) * key_dim;
            let matrix = &mut state[(time / steps * value_heads + head) * value_dim * key_dim..]
                [..value_dim * key_dim];
            for (row, value) in matrix.chunks_mut(key_dim).zip(gate * value_dim..) {
                row.iter_mut().for_each(|s| *s *= f64::from(x.g[gate]));
                let delta =
                    f64::from(x.beta[gate]) * (f64::from(x.v[value]) - dot(row, &x.k[keys..]));
                row.iter_mut().zip(&x.k[keys..]).for_each(|(s, &k)| *s += delta * f64::from(k));
                y[value] = dot(row, &x.q[keys..]);
            }
        }
        [y, state]
    }
}

/// The largest `|got - want| / max(1, |want|)`, which is infinite if a result is NaN.
pub fn largest_error(got: &Solution<f32>, want: &Solution<f64>) -> f64 {
    let pairs = got.iter().flatten().zip(want.iter().flatten());
    let errors = pairs.map(|(&got, want)| (f64::from(got) - want).abs() / want.abs().max(1.0));
    errors
        .fold(0.0, |largest, error| if error.is_nan() { f64::INFINITY } else { largest.max(error) })
}
