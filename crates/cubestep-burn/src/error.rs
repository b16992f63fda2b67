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
    /// The parameter at this path, or its gradient, is on another device than the optimizer's state.
    #[error("{0:?} or its gradient is on another device than the optimizer")]
    Device(String),
    /// The parameter at this path has the first shape, and its gradient the second.
    #[error("{0:?} has shape {1:?}, and its gradient {2:?}")]
    Shape(String, Vec<usize>, Vec<usize>),
    /// The schedule gives this parameter another learning rate than the rest of its group.
    #[error(
        "{0:?} has another learning rate than the rest of its group; give it a group of its own"
    )]
    LearningRate(String),
    /// Two parameters take turns at this path, as those of two models of one type would.
    #[error(
        "{0:?} was replaced by another parameter and has come back; give each model its own optimizer"
    )]
    SharedPath(String),
    /// A `Learner` resumed from a checkpoint that does not hold this optimizer's state.
    #[error("the learner's checkpoint has no state of cubestep; call `load` before `into_learner`")]
    NoState,
    /// Under a `Learner`, the model cannot reach a dynamic loss scale to multiply its loss by.
    #[error(
        "a dynamic loss scale does not work under a learner; use a fixed one, or a loop of your own"
    )]
    DynamicLossScale,
    /// There is no parameter to tell the device by.
    #[error("the model has no float parameter")]
    NoParameters,
    /// The gradients are spread over several devices.
    #[error("training on several devices is not supported")]
    SeveralDevices,
    /// Burn could not compute a weight or a gradient.
    #[error("Burn failed before the step: {0}")]
    Burn(String),
    /// cubestep refused, or the device failed.
    #[error(transparent)]
    Step(#[from] cubestep::Error),
}

pub(crate) type Result<T = (), E = Error> = std::result::Result<T, E>;
