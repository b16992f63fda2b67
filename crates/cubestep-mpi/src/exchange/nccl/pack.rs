//! Copies a bucket's gradients into its runs, in one launch. The copy is a rule whose weights are the runs.

use cubestep::cubecl::{self, prelude::*};
use cubestep::{
    Buffer, Device, ErrorKind, Optimizer, Options, Parameter, Precision, Rounding, Rule, Update,
};

use crate::error::Result;
use crate::shares::Piece;

/// `w = g / divisor`.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
struct Pack {
    lr: f64,
    divisor: f64,
}

impl Rule for Pack {
    const NAME: &'static str = "pack";
    type Update = Self;

    fn state(&self) -> &'static [&'static str] {
        &[]
    }

    fn lr_mut(&mut self) -> &mut f64 {
        &mut self.lr
    }

    fn coefficients(&self) -> Result<Vec<f64>, ErrorKind> {
        Ok(vec![self.divisor])
    }
}

#[cube]
impl Update for Pack {
    fn apply<N: Size>(
        _weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        _state: &mut Sequence<Vector<f32, N>>,
        _lr: f32,
        k: &Sequence<f32>,
    ) -> Vector<f32, N> {
        grad / Vector::new(k[0])
    }

    fn prepare(_k: &mut Sequence<f32>, _step: u32) {}
}

pub(super) struct Packer {
    optimizer: Optimizer,
    /// Each piece, and its place in a run.
    pub pieces: Vec<(Piece, Buffer)>,
}

impl Packer {
    pub fn new(device: &Device, pieces: Vec<(Piece, Buffer)>, divisor: usize) -> Result<Self> {
        // With no master copy. Runs of 16 bits get numbers of their own type, which no rounding changes.
        let options = Options::new().precision(Precision::new().rounding(Rounding::Stochastic));
        let mut optimizer =
            Optimizer::new(device, Pack { lr: 0.0, divisor: divisor as f64 }, options)?;
        let places = pieces.iter().enumerate();
        optimizer.add(places.map(|(index, (_, place))| {
            Parameter::lent(&index.to_string(), place.len()).dtype(place.dtype())
        }))?;
        Ok(Self { optimizer, pieces })
    }

    /// Packs the gradient that `grad_of` gives for each tensor, or zeros.
    pub fn pack<'a>(&mut self, grad_of: impl Fn(usize) -> Option<&'a Buffer>) -> Result {
        let grads =
            self.pieces.iter().map(|(Piece { tensor, elements }, place)| match grad_of(*tensor) {
                Some(grad) => grad.slice(elements.clone()).map(Some),
                None => zero(place).map(|()| None),
            });
        let grads = grads.collect::<Result<Vec<_>, _>>()?;
        let pairs =
            self.pieces.iter().zip(&grads).map(|((_, place), grad)| Some((place, grad.as_ref()?)));
        Ok(self.optimizer.step_lent(pairs)?)
    }
}

fn zero(buffer: &Buffer) -> cubestep::Result<()> {
    match buffer.dtype() {
        cubestep::DType::F16 => buffer.fill(cubestep::half::f16::ZERO),
        cubestep::DType::Bf16 => buffer.fill(cubestep::half::bf16::ZERO),
        _ => buffer.fill(0.0f32),
    }
}

/// `len` zeros of `dtype`.
pub(super) fn zeros(
    device: &Device,
    dtype: cubestep::DType,
    len: usize,
) -> cubestep::Result<Buffer> {
    match dtype {
        cubestep::DType::F16 => Buffer::filled(device, len, cubestep::half::f16::ZERO),
        cubestep::DType::Bf16 => Buffer::filled(device, len, cubestep::half::bf16::ZERO),
        _ => Buffer::zeros(device, len),
    }
}
