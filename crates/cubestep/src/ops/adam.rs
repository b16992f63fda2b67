//! One Adam or AdamW step on one tensor.

use cubestep_kernels::rules::adam::{AdamUpdate, k};
use cubestep_kernels::step::average::AveragingLaunch;
use cubestep_kernels::step::update::{CellLaunch, update_one};
use cubestep_kernels::step::update_tile::{FactorsLaunch, Formats, OriginsLaunch};
use cubestep_kernels::tile::memory::OriginLaunch;

use crate::check;
use crate::dtype::DType;
use crate::error::{Checked, ErrorKind, Result, named};
use crate::plan::limits::{Vectors, Work};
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
        if !device.is_capturing() || (is_one(k::BOOST1) && is_one(k::BOOST2)) {
            return Ok(());
        }
        Err(ErrorKind::Combination {
            first: "a bias correction from the host".into(),
            second: "the capture of a graph, since every replay would repeat this step's correction; \
                     step outside the capture, or call `Optimizer::record`, which counts on the device"
                .into(),
        })
    }

    /// The numbers that the step reads on the device.
    fn scalars(&self, device: &Device) -> Checked<Vec<Named<'a>>> {
        let all = [("lr", &self.step.device_lr), ("grad_scale", &self.step.device_grad_scale)];
        let given = all.into_iter().filter_map(|(name, scalar)| Some((name, scalar.as_ref()?)));
        given.map(|(name, own)| operand::scalar(name, own, device).map(|()| (name, own))).collect()
    }

    pub fn run<'b>(
        &self,
        weights: &'b Buffer,
        grad: &'b Buffer,
        state: impl Iterator<Item = (&'static str, &'b Buffer)>,
    ) -> Checked {
        let device = weights.device();
        let written: Vec<Named> = [("weights", weights)].into_iter().chain(state).collect();
        operand::typed("weights", weights, device, DType::F32)?;
        operand::floats("grad", grad, device)?;
        check::length("grad", grad.len(), "weights", weights.len())?;
        operand::alike(written.iter().copied(), DType::F32)?;
        let mut read = self.scalars(device)?;
        read.push(("grad", grad));
        check_disjoint(&written, &read)?;
        self.check_capture(device)?;
        if weights.is_empty() {
            return Ok(());
        }

        let formats = TensorFormat::F32.with_grad(grad.dtype());
        let state = || written[1..].iter().map(|&(_, array)| array);
        let all = [weights, grad].into_iter().chain(state());
        let offsets: Vec<_> = all.map(Buffer::offset).collect();
        let vectors = device.limits().vectors(formats.narrow());
        let arrays = Arrays {
            span: Span::new(weights.len(), offsets.iter().copied(), vectors),
            formats,
            offsets,
            bindings: [
                Binding::updates([weights]),
                Binding::updates(state()),
                Binding::updates(None),
                Binding::reads([grad]),
            ],
            on_host: Vec::new(),
        };
        // SAFETY: every array has the span's length, and nothing that is written overlaps another argument.
        unsafe { self.queue(device, arrays) }
    }

    /// Takes the step in the host's own memory, on a CPU that [has addresses](crate::plan::limits::Limits). `written`
    /// has the weights and then the state, each as long as `grad`.
    pub fn run_in_place(&self, device: &Device, written: &mut [Vec<f32>], grad: &[f32]) -> Checked {
        assert!(written.iter().all(|array| array.len() == grad.len()));
        self.scalars(device)?;
        let mut on_host: Vec<_> =
            written.iter_mut().map(|array| array.as_mut_ptr() as u64).collect();
        on_host.insert(1, grad.as_ptr() as u64);
        // A `Vec` has only the alignment of its elements.
        let vectors = Vectors { access: false, ..device.limits().vectors(false) };
        device.with_scratch(1, |witness| {
            let arrays = Arrays {
                span: Span::new(grad.len(), [0], vectors),
                formats: TensorFormat::F32.with_grad(DType::F32),
                offsets: vec![0; on_host.len()],
                // CubeCL reports a kernel's failure to compile only on the buffers that the kernel may write.
                bindings: [None, None, Some(witness), None].map(Binding::updates),
                on_host,
            };
            // SAFETY: the arrays are separate, have the span's length, and are borrowed until the work has ended.
            let queued = unsafe { self.queue(device, arrays) };
            // On the CPU, a flush waits for the work.
            queued.and(device.exclusive(|client| Ok(client.flush()?)))
        })
    }

    /// # Safety
    ///
    /// Each array must have the span's length from its offset on, and none that is written may overlap another. The
    /// [`scalars`](Self::scalars) must have been checked.
    unsafe fn queue(&self, device: &Device, arrays: Arrays) -> Checked {
        let Arrays { span, formats, offsets, bindings: [weights, state, extras, grad], on_host } =
            arrays;
        let lr = self.step.device_lr.as_ref();
        let grad_scale = self.step.device_grad_scale.as_ref();
        let reach = Buffer::reach(lr.into_iter().chain(grad_scale));
        let shape = span.shape(device.limits(), Work::UpdateOne, reach);
        let bindings =
            [weights, state, extras, grad, Binding::reads(lr), Binding::reads(grad_scale)];
        let cell = |argument: Argument, scalar: Option<&Buffer>| {
            CellLaunch::new(argument.words(), scalar.map_or(0, Buffer::offset))
        };
        let origin = |array: usize| OriginLaunch::new(0, span.origin(offsets[array]));
        // SAFETY: the caller has promised all that the kernel needs.
        let launch = unsafe {
            Launch::new(
                shape,
                bindings,
                (formats, self.coefficients.len(), on_host.len()),
                |call, [weights, state, extras, grad, rate, scale], (formats, ..)| {
                    let of_state = offsets[2..].iter().map(|&offset| span.origin(offset)).collect();
                    let no_lines = std::iter::empty().collect();
                    let k = self.coefficients.iter().map(|&value| value as f32).collect();
                    call_kernel!(
                        call,
                        update_one::launch_unchecked::<AdamUpdate>,
                        call.lanes,
                        weights.words(),
                        state.words(),
                        extras.words(),
                        grad.words(),
                        on_host.iter().copied().collect(),
                        cell(rate, lr),
                        cell(scale, grad_scale),
                        OriginsLaunch::new(
                            span.arg(),
                            origin(0),
                            origin(1),
                            of_state,
                            0,
                            0,
                            no_lines
                        ),
                        FactorsLaunch::new(
                            self.step.grad_scale as f32,
                            1.0,
                            self.lr,
                            AveragingLaunch::new(0.0, 0.0, 0),
                            k,
                        ),
                        call.jobs(span.tiles()),
                        formats,
                        call.team,
                    );
                },
            )
        };
        launch::run(device, &[launch])
    }
}

/// The arrays of one launch, which are either bound or on the host.
struct Arrays<'a> {
    span: Span,
    formats: Formats,
    /// Where the weights, the gradient and each array of state begin, in that order.
    offsets: Vec<usize>,
    /// The weights, the state, any further buffer and the gradient.
    bindings: [Binding<'a>; 4],
    /// The addresses of the arrays, in the order of `offsets`, if they are not bound.
    on_host: Vec<u64>,
}
