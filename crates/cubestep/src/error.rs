//! What a refused or failed call returns.

use std::path::PathBuf;

use cubecl::server::ServerError;

use crate::backend::Backend;
use crate::dtype::DType;

/// The result of any call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An operation that was refused or that failed. A refused call has changed nothing.
///
/// It prints as `adamw: grad has 8 elements, weights have 4`.
#[derive(Debug)]
pub struct Error {
    operation: &'static str,
    kind: Box<ErrorKind>,
    /// What to do about the error, where the kind alone does not say.
    advice: Option<String>,
}

impl Error {
    /// The name of the call.
    pub fn operation(&self) -> &'static str {
        self.operation
    }

    /// What was wrong.
    pub fn kind(&self) -> &ErrorKind {
        &self.kind
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}", self.operation, self.kind)?;
        match &self.advice {
            Some(advice) => write!(f, "; {advice}"),
            None => Ok(()),
        }
    }
}

/// The source is the system's own error, when a file could not be read or written.
///
/// ```
/// use std::error::Error;
/// let error = cubestep::Checkpoint::open("no such file").unwrap_err();
/// let source = error.source().and_then(|source| source.downcast_ref::<std::io::Error>());
/// assert_eq!(source.map(std::io::Error::kind), Some(std::io::ErrorKind::NotFound));
/// ```
impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.kind.source()
    }
}

/// The cause of an [`Error`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields mean")]
pub enum ErrorKind {
    /// Two lengths that must agree do not.
    #[error("{name} {} {len} elements, {other} {} {expected}", has(name), has(other))]
    Length { name: String, len: usize, other: String, expected: usize },
    /// A buffer holds another type than the operation takes.
    #[error("{name} holds {found}, not {expected}")]
    ElementType { name: String, found: DType, expected: DType },
    /// A number is outside its domain.
    #[error("{name} is {value:?}, but must be {expected}")]
    Setting { name: String, value: f64, expected: String },
    /// A range leaves its buffer or tensor.
    #[error("{name}: {start}..{end} is not within {}..{}", bounds.start, bounds.end)]
    Range { name: String, start: usize, end: usize, bounds: std::ops::Range<usize> },
    /// A tensor's elements do not lie as the operation needs them.
    #[error("shape {shape:?} with strides {strides:?} {problem}")]
    Layout { shape: Vec<usize>, strides: Vec<usize>, problem: String },
    /// Memory that would be written is part of another argument too.
    #[error("{name} overlaps {other}")]
    Overlap { name: String, other: String },
    /// A name is used twice.
    #[error("{name} is listed twice")]
    Duplicate { name: String },
    /// Something that is needed is not there.
    #[error("{name} is missing")]
    Missing { name: String },
    /// Something was given that has no place.
    #[error("{name} is not expected")]
    Unexpected { name: String },
    /// Two things that must be the same differ.
    #[error("{name} is {found}, not {expected}")]
    Mismatch { name: String, found: String, expected: String },
    /// Two choices cannot be made together.
    #[error("{first} cannot be used with {second}")]
    Combination { first: String, second: String },
    /// A choice of a recipe takes no tensor. `examples` has some names of the model's tensors.
    #[error("{choice} takes none of the model's tensors, whose names are such as {examples:?}")]
    EmptyChoice { choice: String, examples: Vec<String> },
    /// The call would make a wrong run. The message has the cause, and what to do.
    #[error("{cause}; {remedy}")]
    Misuse { cause: String, remedy: String },
    /// A size is past a limit of the device or of the library.
    #[error("{name} is {size}, and the limit is {limit}")]
    TooLarge { name: String, size: u64, limit: u64 },
    /// A buffer belongs to another device.
    #[error("{name} is on another device")]
    ForeignDevice { name: String },
    /// A buffer belongs to another stream of this device, whose work is not ordered with ours.
    #[error("{name} is on another stream; make it through this `Device` or its client")]
    ForeignStream { name: String },
    /// There is no backend of that name.
    #[error("{name:?} is no backend; the names are cpu, cuda, rocm, metal, vulkan and wgpu")]
    UnknownBackend { name: String },
    /// The backend's cargo feature is off.
    #[error("the {backend} backend was not compiled in; turn on cubestep's `{backend}` feature")]
    NotCompiled { backend: Backend },
    /// There is no such device on this machine.
    #[error("no device: {reason}")]
    NoDevice { reason: String },
    /// The device lacks a feature.
    #[error("the device lacks {feature}")]
    Unsupported { feature: String },
    /// A blocking call was made in a browser, where no thread may wait.
    #[error("a browser cannot wait for the device; call a form whose name ends in `_async`")]
    WouldBlock,
    /// The device could not allocate a buffer. It stays usable.
    #[error("out of device memory for {bytes} bytes: {reason}")]
    OutOfMemory { bytes: u64, reason: String },
    /// The host has no room for [state that is to live there](crate::Precision::on_host).
    #[error("out of host memory for {bytes} bytes of state: {reason}")]
    OutOfHostMemory { bytes: u64, reason: String },
    /// A kernel did not compile or launch, or an argument is the output of a kernel that failed.
    #[error("the device reported: {reason}")]
    Device { reason: String },
    /// The recording belongs to another optimizer, or it is out of date: since it was made, tensors or groups were
    /// added, or skipping was turned on.
    #[error("the recording is not of this optimizer's present tensors and groups; record again")]
    StaleRecording,
    /// A file is not a whole checkpoint.
    #[error("{path:?} is not a usable checkpoint: {reason}")]
    Corrupt { path: PathBuf, reason: String },
    /// A checkpoint was written by a later release.
    #[error("{path:?} has format version {found}, and this release reads up to {supported}")]
    NewerVersion { path: PathBuf, found: u32, supported: u32 },
    /// A load failed or was dropped after it had begun to copy, and no later load has replaced
    /// all that it may have written.
    #[error(
        "a load did not finish, so {name} may be a mix of old and new state; load again, with \
         options that replace all that the unfinished load would have, or build a new optimizer"
    )]
    UnfinishedLoad { name: String },
    /// A file could not be read or written.
    #[error("{path:?}: {error}")]
    Io {
        path: PathBuf,
        #[source]
        error: std::io::Error,
    },
    /// Carries advice to the public call, which moves it into the [`Error`]. So [`Error::kind`]
    /// never returns this variant.
    #[doc(hidden)]
    #[error("{kind}; {advice}")]
    Advised { kind: Box<ErrorKind>, advice: String },
}

impl ErrorKind {
    /// Adds what to do about the error to its message. Callers still match on the kind itself.
    pub(crate) fn advise(self, advice: impl Into<String>) -> Self {
        let kind = match self {
            Self::Advised { kind, .. } => kind,
            kind => Box::new(kind),
        };
        Self::Advised { kind, advice: advice.into() }
    }
}

fn has(subject: &str) -> &'static str {
    if subject.ends_with("weights") { "have" } else { "has" }
}

impl From<ServerError> for ErrorKind {
    fn from(error: ServerError) -> Self {
        Self::Device { reason: reason(&error) }
    }
}

/// CubeCL's message on one line, without the backtrace that it appends.
pub(crate) fn reason(error: &ServerError) -> String {
    let text = error.to_string();
    let message = text.split("Backtrace:").next().unwrap_or_default();
    message.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// The result of a function inside an operation, which [`named`] turns into a [`Result`].
pub(crate) type Checked<T = ()> = std::result::Result<T, ErrorKind>;

/// Runs the body of the public call `operation`.
pub(crate) fn named<T>(operation: &'static str, body: impl FnOnce() -> Checked<T>) -> Result<T> {
    body().map_err(|kind| match kind {
        ErrorKind::Advised { kind, advice } => Error { operation, kind, advice: Some(advice) },
        kind => Error { operation, kind: Box::new(kind), advice: None },
    })
}

/// [`named`] for a body that waits.
pub(crate) async fn named_async<T>(
    operation: &'static str,
    body: impl Future<Output = Checked<T>>,
) -> Result<T> {
    let outcome = body.await;
    named(operation, || outcome)
}
