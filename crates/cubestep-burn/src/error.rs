//! What the adapter refuses.

/// Why an optimizer could not be made, or a step could not be taken.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The parameter at this path is on a backend that does not run on CubeCL.
    #[error(
        "{0:?} is not on one of Burn's CubeCL backends: cuda, rocm, metal, vulkan, wgpu or cpu"
    )]
    Backend(String),
    /// The parameter at this path, or its gradient, has this type.
    #[error("{0:?} or its gradient is {1:?}, and not f32, f16 or bf16")]
    ElementType(String, burn::tensor::DType),
    /// The parameter at this path is bf16, and the device compiles its kernels to WGSL, which lacks that type.
    #[error("{0:?} is bf16, which Burn cannot compute under WGSL; cast the model to f16 or f32")]
    NoBf16(String),
    /// The parameter at this path, or its gradient, is on another device than the optimizer's state.
    #[error(
        "{0:?} or its gradient is on another device than the optimizer; move the whole model to its device before `init`"
    )]
    Device(String),
    /// The parameter at this path has the first shape, and its gradient the second.
    #[error("{0:?} has shape {1:?}, and its gradient {2:?}")]
    Shape(String, Vec<usize>, Vec<usize>),
    /// The attribute of this name has this shape, and the scene has this number of rows.
    #[error("{0:?} has shape {1:?}, and the scene has {2} rows")]
    Rows(String, [usize; 2], usize),
    /// The attribute of this name is the result of a tracked operation, so it would never get a gradient.
    #[error(
        "{0:?} is not an autodiff leaf, so it gets no gradient; call `.detach().require_grad()` on it"
    )]
    NoLeaf(String),
    /// The parameter at this path has the second shape, and its state has the first.
    #[error("{0:?} has changed its shape from {1:?} to {2:?}; give it a new id to start it afresh")]
    Reshaped(String, Vec<usize>, Vec<usize>),
    /// The loaded state is of several parameters that have had this path, and the model has none of their ids.
    #[error(
        "the state is of several parameters at {0:?}; load the model from Burn's record, which keeps their ids"
    )]
    SharedPath(String),
    /// A group or another choice takes no parameter. The text says which, and has some real paths.
    #[error("{0}")]
    EmptyGroup(String),
    /// The parameter at this path has its outputs on this axis, and its group of Muon has the other axis.
    #[error(
        "{0:?} needs a group of Muon with `output_axis(OutputAxis::{1:?})`; `OptimizerConfig::muon` sets each layer's axis"
    )]
    OutputAxis(String, cubestep::OutputAxis),
    /// The optimizer keeps an average of none of the model's parameters.
    #[error(
        "the optimizer has no average of this model's parameters; see `OptimizerConfig::average_all`"
    )]
    NoAverage,
    /// A step was taken, and must not be taken again. This error then kept some averages from moving, and they catch up
    /// in the next step.
    #[error(
        "the step was taken, but the averages of parameters with no gradient did not move: {0}"
    )]
    IdleAverages(Box<Error>),
    /// The checkpoint has an average of this tensor, whose group here keeps none.
    #[error(
        "the checkpoint has an average of {0:?}, and this optimizer keeps none of it; call `OptimizerConfig::average_all`, or drop the average with `allow_extra()`"
    )]
    UnplacedAverage(String),
    /// A sharded save or load was not given the model, and would leave out a part of it.
    #[error(
        "`inner()` cannot reach the model's running statistics or its replaced frozen parameters; call `optim.save(&model, ..)` and `optim.load(&mut model, ..)`"
    )]
    ModelOutOfReach,
    /// The frozen parameter at this path has other values than in the run that wrote a sharded
    /// checkpoint.
    #[error(
        "the frozen {0:?} has other values than when the checkpoint was saved; load the frozen weights before `init_sharded`, or take only the state with `keep_weights()`"
    )]
    FrozenDiffers(String),
    /// The parameter at this path is not one of those that the sharded optimizer was made with.
    #[error(
        "{0:?} is new or has been replaced; call `add` for a new parameter, and change a sharded model only through its optimizer"
    )]
    Replaced(String),
    /// A call of the sharded optimizer failed, on this rank or on another.
    #[cfg(feature = "mpi")]
    #[error(transparent)]
    Sharded(#[from] cubestep_mpi::Error),
    /// The checkpoint was converted from PyTorch, whose `Linear` is the transpose of Burn's.
    #[error("the checkpoint has PyTorch's layout of `Linear`; call `import_torch`")]
    TorchLayout,
    /// A record or a checkpoint cannot be read, or does not fit the optimizer.
    #[error("the state cannot be imported: {0}")]
    Import(String),
    /// A `Learner` resumed from a checkpoint that does not hold this optimizer's state.
    #[error("the learner's checkpoint has no state of cubestep; call `load` before `into_learner`")]
    NoState,
    /// The optimizer has a loss scale, and no loss has been multiplied by it since the last step.
    #[error(
        "the loss was not multiplied by this optimizer's loss scale since its last step or load; pass the loss of each step through `optim.scaler()`, and give the model a new scaler with each new optimizer"
    )]
    UnscaledLoss,
    /// The loss was multiplied by the scale of another optimizer of the same model.
    #[error(
        "the loss was multiplied by another optimizer's loss scale, which this one would not divide out; give the model this optimizer's `scaler()`"
    )]
    OtherScaler,
    /// The closure of a recording multiplied its loss by a loss scale.
    #[error("`record` scales the loss itself; give it a loss that has not been through a scaler")]
    ScaledTwice,
    /// A step was given no gradient for any of the model's parameters.
    #[error(
        "none of the model's parameters has a gradient; compute the loss with this model, on a device with autodiff, and not with `valid()`, a frozen model or one from before a load"
    )]
    NoGradients,
    /// Under a `Learner`, the model's own `optimize` did something that a whole-model step cannot follow.
    #[error(
        "the model's own `optimize` {0}; make such changes in `TrainStep::step`, in the schedule or after `optim.step`"
    )]
    OwnOptimize(String),
    /// Gradients have been accumulated for a step, and this call would leave them out.
    #[error(
        "gradients have been accumulated, and this call would leave them out; call `step_accumulated` with their model, or `discard_accumulated`"
    )]
    Accumulated,
    /// The options neither clip, skip nor scale, so steps do not measure their gradients.
    #[error("steps measure nothing; turn on `max_grad_norm`, `skip_nonfinite` or a loss scale")]
    Unmeasured,
    /// A training step cannot be recorded as a graph, for this reason.
    #[error("the training step cannot be recorded: {0}")]
    Capture(String),
    /// A recording is of another model, or the model's tensors have been replaced since it was made.
    #[error("the recording is not of the model's present tensors; record again")]
    StaleRecording,
    /// There is no parameter to tell the device by.
    #[error("the model has no float parameter")]
    NoParameters,
    /// A `Learner` runs a replica of the model on each of several devices.
    #[error(
        "distributed data parallel training is not supported; use `ExecutionStrategy::MultiDevice`"
    )]
    SeveralDevices,
    /// Burn could not compute a weight or a gradient.
    #[error("Burn failed before the step: {0}")]
    Burn(String),
    /// cubestep refused, or the device failed.
    #[error(transparent)]
    Step(cubestep::Error),
}

impl From<cubestep::Error> for Error {
    fn from(error: cubestep::Error) -> Self {
        match error.kind() {
            cubestep::ErrorKind::EmptyChoice { .. } => Self::EmptyGroup(error.to_string()),
            _ => Self::Step(error),
        }
    }
}

pub(crate) type Result<T = (), E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn failed_input() -> Self {
        Self::Burn("an operation that the step needs has failed".into())
    }
}

/// For calls whose signature is Burn's and has no error, where a run that went on would be wrong.
pub(crate) fn or_stop<T>(outcome: Result<T>) -> T {
    outcome.unwrap_or_else(|error| panic!("cubestep stops the run: {error}"))
}
