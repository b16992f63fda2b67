//! What this crate refuses.

/// Why a device could not be opened, or memory could not be wrapped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// cubestep refused the device or the buffer.
    #[error(transparent)]
    Local(#[from] cubestep::Error),
    /// An argument does not fit, or the driver failed.
    #[error(transparent)]
    Argument(#[from] cubestep::ErrorKind),
}

#[cfg(feature = "cuda")]
impl From<cudarc::driver::DriverError> for Error {
    fn from(error: cudarc::driver::DriverError) -> Self {
        cubestep::ErrorKind::Device { reason: error.to_string() }.into()
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;
