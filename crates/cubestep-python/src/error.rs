//! cubestep's errors, as Python's exceptions.

use cubestep::ErrorKind;
use pyo3::PyErr;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};

pub(crate) struct Error(pub PyErr);

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;

impl Error {
    fn of(kind: &ErrorKind, message: String) -> Self {
        Self(match kind {
            ErrorKind::OutOfMemory { .. } | ErrorKind::OutOfHostMemory { .. } => {
                PyMemoryError::new_err(message)
            }
            ErrorKind::Device { .. }
            | ErrorKind::NoDevice { .. }
            | ErrorKind::Unsupported { .. } => PyRuntimeError::new_err(message),
            _ => PyValueError::new_err(message),
        })
    }

    pub fn runtime(message: impl ToString) -> Self {
        Self(PyRuntimeError::new_err(message.to_string()))
    }
}

impl From<cubestep::Error> for Error {
    fn from(error: cubestep::Error) -> Self {
        Self::of(error.kind(), error.to_string())
    }
}

impl From<cubestep_foreign::Error> for Error {
    fn from(error: cubestep_foreign::Error) -> Self {
        match error {
            cubestep_foreign::Error::Local(own) => own.into(),
            cubestep_foreign::Error::Argument(kind) => Self::of(&kind, kind.to_string()),
            other => Self::runtime(other),
        }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        // The user never saw the JSON, so a position in it would not help.
        let position = format!(" at line {} column {}", error.line(), error.column());
        Self(PyValueError::new_err(error.to_string().replace(&position, "")))
    }
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        error.0
    }
}
