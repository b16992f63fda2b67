//! The choice of an exchange.

use std::time::Duration;

use cubestep::{Buffer, DType, ErrorKind};

use super::Exchange;
use super::host::Host;
use crate::error::{Error, Result};
use crate::ranks::Ranks;
use crate::shares::Shares;

/// The most elements in a bucket, whose bytes MPI counts in an `int`.
const MAX_BUCKET_LEN: usize = 1 << 28;

/// How gradients and weights travel between the ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Through the host and MPI, with gradients in f32. It works on every backend.
    #[default]
    Host,
    /// From GPU to GPU, by NCCL. It needs this crate's `nccl` feature, and a CUDA device.
    ///
    /// Gradients are reduced in this type. With f32, they may have any type. With f16 or bf16, which send half the
    /// bytes, they must have that type.
    Nccl(DType),
}

/// What the program has said of the exchange.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Setup {
    pub transport: Transport,
    pub bucket_len: Option<usize>,
    pub timeout: Option<Duration>,
}

impl Setup {
    fn chosen_bucket_len(&self) -> usize {
        self.bucket_len.unwrap_or(if self.transport == Transport::Host { 1 << 22 } else { 1 << 25 })
    }

    pub fn chosen_timeout(&self) -> Option<Duration> {
        self.timeout.or((self.transport != Transport::Host).then_some(Duration::from_mins(30)))
    }

    /// The lines that all ranks must agree on, if the choices are valid.
    pub fn checked(&self) -> Result<[String; 2]> {
        match self.transport {
            Transport::Nccl(_) if !cfg!(feature = "nccl") => {
                return Err(Error::Nccl("turn on the `nccl` feature of cubestep-mpi".into()));
            }
            Transport::Nccl(found @ DType::U32) => {
                let name = "the transport".into();
                return Err(ErrorKind::ElementType { name, found, expected: DType::F32 }.into());
            }
            _ => {}
        }
        let bucket_len = self.chosen_bucket_len();
        if !(1..=MAX_BUCKET_LEN).contains(&bucket_len) {
            let name = "bucket_len".into();
            let expected = format!("from 1 to {MAX_BUCKET_LEN}");
            return Err(ErrorKind::Setting { name, value: bucket_len as f64, expected }.into());
        }
        Ok([format!("the transport {:?}", self.transport), format!("bucket_len {bucket_len}")])
    }

    /// The exchange for `weights`, whose pieces `local` holds. It gives every rank the weights of rank 0.
    pub fn connect(
        &self,
        ranks: &Ranks,
        local: &cubestep::Optimizer,
        shares: &Shares,
        weights: &[Buffer],
    ) -> Result<Box<dyn Exchange>> {
        let bucket_len = self.chosen_bucket_len();
        let exchange: Box<dyn Exchange> = match self.transport {
            #[cfg(feature = "nccl")]
            Transport::Nccl(dtype) => {
                let timeout = self.chosen_timeout().unwrap_or(Duration::MAX);
                let device = local.device();
                Box::new(super::nccl::Nccl::new(
                    ranks, device, shares, weights, bucket_len, dtype, timeout,
                )?)
            }
            _ => {
                let means = ranks.all_succeed(local.gradient_slab().map_err(Into::into))?;
                let weights = weights.to_vec();
                Box::new(Host { shares: shares.clone(), bucket_len, weights, means })
            }
        };
        ranks.all_succeed(exchange.broadcast(ranks))?;
        Ok(exchange)
    }
}
