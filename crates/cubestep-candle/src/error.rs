//! What the adapter refuses.

use candle_core::{DType, DeviceLocation};

/// Why an optimizer could not be made, or a step could not be taken. It converts to candle's own error.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The variable of this name is on candle's CUDA device, and this crate's `cuda` feature is off.
    #[error("{0:?} is on candle's CUDA device; turn on the `cuda` feature of cubestep-candle")]
    CudaFeature(String),
    /// The variable of this name, or its gradient, is on this device, and the optimizer is on another.
    #[error("{0:?} or its gradient is on another device than the optimizer: {1:?}")]
    Device(String, DeviceLocation),
    /// The variable of this name, or its gradient, has this type.
    #[error("{0:?} or its gradient is {1:?}, and not f32, f16 or bf16")]
    ElementType(String, DType),
    /// The variable of this name has the first shape, and its gradient the second.
    #[error("{0:?} has shape {1:?}, and its gradient {2:?}")]
    Shape(String, Vec<usize>, Vec<usize>),
    /// A group or another choice takes no variable. The text says which, and has some real names.
    #[error("{0}")]
    EmptyGroup(String),
    /// These two names are of one variable, and different groups take them.
    #[error("{0:?} and {1:?} are tied, so one group must take both")]
    TiedGroups(String, String),
    /// There is no float variable to train.
    #[error("there is no float variable; build the model before the optimizer")]
    NoVariables,
    /// No variable of the optimizer has a gradient.
    #[error(
        "no variable has a gradient, so the step would train nothing; check that the loss is computed from these variables, and only by operations that have a backward pass"
    )]
    NoGradients,
    /// The optimizer is made from a list, which has no names, and whose order may differ in the next process.
    #[error(
        "groups, selectors and checkpoints need the variables' names; make the optimizer with `OptimizerConfig::init`"
    )]
    Unnamed,
    /// The optimizer has a loss scale, and these gradients are of a loss that has not been scaled.
    #[error(
        "the optimizer has a loss scale; call `backward_step`, or pass the loss through `scale_loss`"
    )]
    UnscaledLoss,
    /// `scale_loss` has been called since the last step, and `backward_step` would scale the loss again.
    #[error(
        "`backward_step` scales the loss itself; after `scale_loss`, call `backward` and `step`"
    )]
    ScaledTwice,
    /// The averages are in the place of the weights.
    #[error("the averages are swapped in; call `swap_out_average` first")]
    Swapped,
    /// No variable has an average to swap in or to copy, or no average is swapped in.
    #[error(
        "there is no average to swap {0} for these variables; `average_all` keeps one, and `swap_in_average` swaps it in"
    )]
    NoAverage(&'static str),
    /// A step was taken, and must not be taken again. This error then kept some averages from moving, and they catch up
    /// in the next step.
    #[error("the step was taken, but the averages of variables with no gradient did not move: {0}")]
    IdleAverages(Box<Error>),
    /// The optimizer trains another variable under this name.
    #[error(
        "{0:?} has been replaced by a new variable; give the old variable its values with `Var::set`, or make a new optimizer"
    )]
    Replaced(String),
    /// cubestep refused the call, or the device failed.
    #[error(transparent)]
    Step(cubestep::Error),
    /// candle's memory could not be reached.
    #[error(transparent)]
    Foreign(#[from] cubestep_foreign::Error),
    /// One of candle's operations failed.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
}

impl From<cubestep::Error> for Error {
    fn from(error: cubestep::Error) -> Self {
        match error.kind() {
            cubestep::ErrorKind::EmptyChoice { .. } => Self::EmptyGroup(error.to_string()),
            _ => Self::Step(error),
        }
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Candle(own) => own,
            other => Self::wrap(other),
        }
    }
}

pub(crate) type Result<T = (), E = Error> = std::result::Result<T, E>;
