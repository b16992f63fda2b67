//! One Adam or AdamW step on one tensor.

use cubestep_kernels::rules::adam::{AdamUpdate, k};
use cubestep_kernels::step::average::AveragingLaunch;
use cubestep_kernels::step::update::{CellLaunch, update_one};
use cubestep_kernels::step::update_tile::{FactorsLaunch, OriginsLaunch};

use crate::check;
use crate::dtype::DType;
use crate::error::{Checked, ErrorKind, Result, named};
use crate::plan::limits::Work;
use crate::plan::span::Span;
use crate::rules::{self, Adam, AdamW, Rule};
use crate::runtime::launch::{self, Argument, Binding, Launch, call_kernel};
use crate::runtime::operand::{self, Named};
use crate::runtime::{Buffer, Device, check_disjoint};
use crate::tensor::state::TensorFormat;

/// Adam's state for one tensor: [`Buffer`]s on the device, or anything like a slice on the host.
/// It starts as zeros.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Moments<T> {
    /// The running average of the gradient.
    pub exp_avg: T,
    /// The running average of its square.
    pub exp_avg_sq: T,
    /// The running maximum of `exp_avg_sq`. It must be given with `amsgrad`, and only then.
    pub max_exp_avg_sq: Option<T>,
}

impl<T> Moments<T> {
    /// The state without `amsgrad`.
    pub fn new(exp_avg: T, exp_avg_sq: T) -> Self {
        Self { exp_avg, exp_avg_sq, max_exp_avg_sq: None }
    }

    /// Adds the array that `amsgrad` needs.
    #[must_use]
    pub fn max_exp_avg_sq(mut self, array: T) -> Self {
        self.max_exp_avg_sq = Some(array);
        self
    }

    /// The arrays and their names.
    pub(crate) fn arrays(&self) -> impl Iterator<Item = (&'static str, &T)> {
        let arrays = [&self.exp_avg, &self.exp_avg_sq].into_iter().chain(&self.max_exp_avg_sq);
        rules::MOMENTS.iter().copied().zip(arrays)
    }
}

impl Moments<Vec<f32>> {
    /// The host's state before the first step, without `amsgrad`.
    pub fn zeros(len: usize) -> Self {
        Self::new(vec![0.0; len], vec![0.0; len])
    }
}

/// The inputs of Adam that differ from step to step: the step's number, the gradient's scale and the learning rate.
#[derive(Clone, Debug)]
pub struct Step {
    bias: Bias,
    grad_scale: f64,
    device_grad_scale: Option<Buffer>,
    device_lr: Option<Buffer>,
}

#[derive(Clone, Copy, Debug)]
enum Bias {
    Number(u64),
    Corrections(f64, f64),
}

impl Step {
    /// Step `number`, counted from 1.
    pub fn number(number: u64) -> Self {
        Self::with(Bias::Number(number))
    }

    /// A step with the caller's own bias corrections, `1 - beta1^t` and `1 - beta2^t`, each in (0, 1].
    pub fn corrections(first: f64, second: f64) -> Self {
        Self::with(Bias::Corrections(first, second))
    }

    fn with(bias: Bias) -> Self {
        Self { bias, grad_scale: 1.0, device_grad_scale: None, device_lr: None }
    }

    /// Multiplies the gradient as it is read. The default is 1.
    #[must_use]
    pub fn grad_scale(mut self, grad_scale: f64) -> Self {
        self.grad_scale = grad_scale;
        self
    }

    /// Also multiplies the gradient by the one f32 in `scalar`, which is read when the kernel runs.
    #[must_use]
    pub fn grad_scale_from(mut self, scalar: &Buffer) -> Self {
        self.device_grad_scale = Some(scalar.clone());
        self
    }

    /// Takes the learning rate from the one f32 in `scalar`, which is read when the kernel runs.
    #[must_use]
    pub fn lr_from(mut self, scalar: &Buffer) -> Self {
        self.device_lr = Some(scalar.clone());
        self
    }

    /// Fills in Adam's coefficients for this step.
    pub(crate) fn correct(&self, coefficients: &mut [f64]) -> Checked {
        let (first, second) = match self.bias {
            Bias::Number(number) => {
                let t = check::setting("step", number as f64, number > 0, "at least 1")?;
                let correction = |rest: f64| -(t * (-rest).ln_1p()).exp_m1();
                (correction(coefficients[k::REST1]), correction(coefficients[k::REST2]))
            }
            Bias::Corrections(first, second) => (first, second),
        };
        let checked = |name, value: f64| {
            check::setting(
                name,
                value,
                value <= 1.0 && value as f32 >= f32::MIN_POSITIVE,
                "in (0, 1]",
            )
        };
        coefficients[k::BOOST1] = checked("the first correction", first)?.recip();
        coefficients[k::BOOST2] = checked("the second correction", second)?.sqrt().recip();
        Ok(())
    }
}

/// One AdamW step, in place.
///
/// `grad` may hold f16 or bf16. The other buffers hold f32: for narrower weights or moments, use an
/// [`Optimizer`](crate::Optimizer).
///
/// A graph would freeze the bias corrections. So while the device's client is capturing, a step is
/// refused unless both corrections are 1.
///
/// ```
/// use cubestep::{AdamW, Buffer, Device, Moments, Step};
/// # fn main() -> cubestep::Result<()> {
/// let device = Device::best()?;
/// let weights = Buffer::from_slice(&device, &[1.0f32, 2.0])?;
/// let grad = Buffer::from_slice(&device, &[30.0f32, -40.0])?;
/// let moments = Moments::new(Buffer::zeros(&device, 2)?, Buffer::zeros(&device, 2)?);
///
/// // Clip the gradient to a norm of 1, and step. None of these calls waits for the device.
/// let (norm, factor) = (Buffer::zeros(&device, 1)?, Buffer::zeros(&device, 1)?);
/// cubestep::norm(&grad, &norm)?;
/// cubestep::clip_factor(&norm, 1.0, &factor)?;
/// let step = Step::number(1).grad_scale_from(&factor);
/// cubestep::adamw(&AdamW::new(), &step, &weights, &grad, &moments)?;
///
/// assert!((moments.exp_avg.read::<f32>()?[0] - 0.1 * 0.6).abs() < 1e-6);
/// # Ok(()) }
/// ```
pub fn adamw(
    settings: &AdamW,
    step: &Step,
    weights: &Buffer,
    grad: &Buffer,
    moments: &Moments<Buffer>,
) -> Result<()> {
    named("adamw", || {
        CheckedStep::new(settings, step, moments)?.run(weights, grad, moments.arrays())
    })
}

/// One Adam step, in place. It is called as [`adamw`] is.
pub fn adam(
    settings: &Adam,
    step: &Step,
    weights: &Buffer,
    grad: &Buffer,
    moments: &Moments<Buffer>,
) -> Result<()> {
    named("adam", || {
        CheckedStep::new(settings, step, moments)?.run(weights, grad, moments.arrays())
    })
}

/// A step whose settings have been checked.
pub(crate) struct CheckedStep<'a> {
    step: &'a Step,
    lr: f32,
    coefficients: Vec<f64>,
}

impl<'a> CheckedStep<'a> {
    pub fn new<T>(
        settings: &impl Rule<Update = AdamUpdate>,
        step: &'a Step,
        moments: &Moments<T>,
    ) -> Checked<Self> {
        let (lr, mut coefficients) = rules::checked(settings)?;
        step.correct(&mut coefficients)?;
        check::finite("grad_scale", step.grad_scale)?;
        let name = String::from("max_exp_avg_sq");
        match (settings.state().contains(&&*name), moments.max_exp_avg_sq.is_some()) {
            (true, false) => Err(ErrorKind::Missing { name }),
            (false, true) => Err(ErrorKind::Unexpected { name }),
            _ => Ok(Self { step, lr: lr as f32, coefficients }),
        }
    }

    /// A graph freezes the bias corrections, which is right only if they no longer change.
    fn check_capture(&self, device: &Device) -> Checked {
        let is_one = |boost: usize| self.coefficients[boost] as f32 == 1.0;
        if !device.client().is_capturing() || (is_one(k::BOOST1) && is_one(k::BOOST2)) {
            return Ok(());
        }
        Err(ErrorKind::Combination {
            first: "a bias correction from the host".into(),
            second: "the capture of a graph, since every replay would repeat this step's correction; \
                     step outside the capture, or call `Optimizer::record`, which counts on the device"
                .into(),
        })
    }

    pub fn run<'b>(
        &self,
        weights: &'b Buffer,
        grad: &'b Buffer,
        state: impl Iterator<Item = (&'static str, &'b Buffer)>,
    ) -> Checked {
        let device = weights.device();
        let written: Vec<Named> = [("weights", weights)].into_iter().chain(state).collect();
        let lr = self.step.device_lr.as_ref();
        let grad_scale = self.step.device_grad_scale.as_ref();
        let mut read = vec![("grad", grad)];
        operand::typed("weights", weights, device, DType::F32)?;
        operand::floats("grad", grad, device)?;
        check::length("grad", grad.len(), "weights", weights.len())?;
        operand::alike(written.iter().copied(), DType::F32)?;
        for (name, scalar) in [("lr", lr), ("grad_scale", grad_scale)] {
            if let Some(scalar) = scalar {
                operand::scalar(name, scalar, device)?;
                read.push((name, scalar));
            }
        }
        check_disjoint(&written, &read)?;
        self.check_capture(device)?;
        if weights.is_empty() {
            return Ok(());
        }

        let formats = TensorFormat::F32.with_grad(grad.dtype());
        let state = &written[1..];
        let offsets = written.iter().map(|(_, array)| array.offset()).chain([grad.offset()]);
        let span = Span::new(weights.len(), offsets, device.limits().vectors(formats.narrow()));
        let shape = span.shape(
            device.limits(),
            Work::UpdateOne,
            Buffer::reach(lr.into_iter().chain(grad_scale)),
        );
        let bindings = [
            Binding::updates([weights]),
            Binding::updates(state.iter().map(|&(_, array)| array)),
            Binding::updates(None),
            Binding::reads([grad]),
            Binding::reads(lr),
            Binding::reads(grad_scale),
        ];
        let cell = |argument: Argument, scalar: Option<&Buffer>| {
            CellLaunch::new(argument.words(), scalar.map_or(0, Buffer::offset))
        };
        // SAFETY: every array has the span's length, each scalar has its element, and nothing that
        // is written overlaps another argument.
        let launch = unsafe {
            Launch::new(
                shape,
                bindings,
                (formats, self.coefficients.len()),
                |call, [w, moments, master, g, rate, scale], (formats, _)| {
                    let tiles = call.jobs(span.tiles());
                    let origins =
                        state.iter().map(|(_, array)| span.origin(array.offset())).collect();
                    let k = self.coefficients.iter().map(|&value| value as f32).collect();
                    call_kernel!(
                        call,
                        update_one::launch_unchecked::<AdamUpdate>,
                        call.lanes,
                        w.words(),
                        moments.words(),
                        master.words(),
                        g.words(),
                        cell(rate, lr),
                        cell(scale, grad_scale),
                        OriginsLaunch::new(
                            span.arg(),
                            span.origin_of(weights),
                            span.origin_of(grad),
                            origins,
                            0,
                            std::iter::empty().collect(),
                        ),
                        FactorsLaunch::new(
                            self.step.grad_scale as f32,
                            1.0,
                            self.lr,
                            AveragingLaunch::new(0.0, 0.0, 0),
                            k,
                        ),
                        tiles,
                        formats,
                        call.team,
                    );
                },
            )
        };
        launch::run(device, &[launch])
    }
}
