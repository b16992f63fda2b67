//! The weights and the gradients that the next step is lent.

use cubestep::{Buffer, DType, Gradients, TensorId};

use crate::device::Device;
use crate::error::{Error, Result};

/// The buffer of some memory of the caller's. It is kept while the address stays, since wrapping allocates.
#[derive(Default)]
struct Wrapped(Option<(u64, Buffer)>);

impl Wrapped {
    /// # Safety
    ///
    /// As for [`Device::wrap`].
    unsafe fn at(
        &mut self,
        device: &Device,
        address: u64,
        dtype: DType,
        len: usize,
    ) -> Result<&Buffer> {
        let kept = self.0.take().filter(|(old, buffer)| *old == address && buffer.dtype() == dtype);
        // SAFETY: the caller makes the same promise.
        let wrap = || unsafe { device.wrap(address, dtype, len) }.map(|buffer| (address, buffer));
        Ok(&self.0.insert(kept.map_or_else(wrap, Ok)?).1)
    }
}

pub(crate) struct Tensor {
    pub name: String,
    pub dtype: DType,
    pub len: usize,
    id: TensorId,
    weights: Wrapped,
    grad: Wrapped,
}

/// One tensor's part in a step.
pub(crate) struct Lent {
    pub tensor: usize,
    pub weights: u64,
    /// The gradient's address, and its type if that is not the weights'.
    pub grad: Option<u64>,
    pub grad_type: Option<DType>,
}

#[derive(Default)]
pub(crate) struct Loan {
    tensors: Vec<Tensor>,
    /// For each tensor, its weights and its gradient, as far as they are lent.
    lent: Vec<(Option<Buffer>, Option<Buffer>)>,
}

impl Loan {
    pub fn push(&mut self, name: String, id: TensorId, dtype: DType, len: usize) {
        self.tensors.push(Tensor {
            name,
            dtype,
            len,
            id,
            weights: Wrapped::default(),
            grad: Wrapped::default(),
        });
    }

    pub fn tensor(&self, index: usize) -> Result<&Tensor> {
        self.tensors.get(index).ok_or_else(|| Error::runtime(format!("there is no tensor {index}")))
    }

    /// Replaces what is lent.
    ///
    /// # Safety
    ///
    /// Each address must be that of its tensor's elements, in each call that is given these buffers.
    pub unsafe fn renew(&mut self, device: &Device, all: impl Iterator<Item = Lent>) -> Result {
        self.lent.clear();
        self.lent.resize(self.tensors.len(), (None, None));
        for Lent { tensor, weights, grad, grad_type } in all {
            let &Tensor { dtype, len, .. } = self.tensor(tensor)?;
            let own = &mut self.tensors[tensor];
            // SAFETY: the caller makes the same promise.
            self.lent[tensor] = unsafe {
                let grad =
                    grad.map(|grad| own.grad.at(device, grad, grad_type.unwrap_or(dtype), len));
                (
                    Some(own.weights.at(device, weights, dtype, len)?.clone()),
                    grad.transpose()?.cloned(),
                )
            };
        }
        Ok(())
    }

    pub fn gradients(&self) -> Gradients {
        let mut gradients = Gradients::new();
        for (tensor, lent) in self.tensors.iter().zip(&self.lent) {
            match lent {
                (Some(weights), Some(grad)) => gradients.insert_lent(tensor.id, weights, grad),
                (Some(weights), None) => gradients.insert_idle(tensor.id, weights),
                (None, _) => continue,
            };
        }
        gradients
    }

    pub fn pairs(&self) -> impl Iterator<Item = Option<(&Buffer, &Buffer)>> {
        self.lent.iter().map(|(weights, grad)| weights.as_ref().zip(grad.as_ref()))
    }

    /// The weights of each tensor that is lent with no gradient.
    pub fn idle(&self) -> impl Iterator<Item = Option<&Buffer>> {
        self.lent.iter().map(|(weights, grad)| weights.as_ref().filter(|_| grad.is_none()))
    }
}
