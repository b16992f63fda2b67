//! The averages of the weights. Each rank holds the average of its own share.

use std::hash::{DefaultHasher, Hasher};

use cubestep::adapter::OptimizerExt;
use cubestep::{Average, Buffer, ErrorKind};

use super::Optimizer;
use crate::error::Result;
use crate::exchange::bytes;

/// The trained weights of a whole tensor, whose average is swapped in.
///
/// They wait on the host, so that the device needs no room for them. Each rank has all of them, so
/// that it can put them back alone, when its optimizer is dropped.
pub(super) struct SetAside {
    weights: Buffer,
    trained: Vec<u8>,
    /// The hash of the average as it was swapped in. It is `None` until the swap has succeeded.
    shown: Option<u64>,
}

fn bytes_of(buffer: &Buffer) -> Result<Vec<u8>> {
    let mut all = Vec::new();
    bytes::append(&mut all, buffer).map(|()| all)
}

fn hash_of(buffer: &Buffer) -> Result<u64> {
    let mut hasher = DefaultHasher::new();
    hasher.write(&bytes_of(buffer)?);
    Ok(hasher.finish())
}

impl SetAside {
    /// Puts the weights back, unless the tensor has been overwritten since the swap.
    fn restore(&self) -> Result {
        if self.shown.is_none() || self.shown == Some(hash_of(&self.weights)?) {
            bytes::write(&self.weights, &self.trained)?;
        }
        Ok(())
    }
}

impl Optimizer {
    /// Gives every rank the averages in place of the weights, as
    /// [`cubestep::Optimizer::swap_in_average`] does. The weights wait in the host's memory, and dropping
    /// the optimizer puts them back. This call is collective.
    pub fn swap_in_average(&mut self) -> Result {
        self.set_aside = self.begin_between_steps("swap_in_average", || {
            self.check_can_train()?;
            let mut set_aside = Vec::new();
            for (part, weights) in self.model.local.parts().iter().zip(&self.model.weights) {
                if self.model.local.has_average(part.name())? {
                    let trained = bytes_of(weights)?;
                    set_aside.push(SetAside { weights: weights.clone(), trained, shown: None });
                }
            }
            Ok(set_aside)
        })?;
        let swapped = self.put_averages_in().and_then(|()| {
            let hashed = self.set_aside.iter_mut().try_for_each(|tensor| {
                tensor.shown = Some(hash_of(&tensor.weights)?);
                Ok(())
            });
            self.ranks.all_succeed(hashed)
        });
        swapped.or_else(|error| self.put_weights_back().and(Err(error)))
    }

    /// Gives every rank the weights back, with the same bits. A tensor that you have overwritten
    /// meanwhile keeps what you wrote. This call is collective.
    pub fn swap_out_average(&mut self) -> Result {
        self.begin_between_steps("swap_out_average", || match self.set_aside.is_empty() {
            true => Err(ErrorKind::Missing { name: "an average that is swapped in".into() }.into()),
            false => Ok(()),
        })?;
        let restored = self.put_weights_back();
        self.ranks.all_succeed(restored)
    }

    /// Makes the averages the weights for good, whether or not they are swapped in. This call is
    /// collective.
    pub fn keep_average(&mut self) -> Result {
        self.begin_between_steps("keep_average", || Ok(()))?;
        if self.set_aside.is_empty() {
            self.put_averages_in()?;
        }
        self.set_aside.clear();
        self.ranks.all_succeed(self.model.local.note_averages_are_weights().map_err(Into::into))
    }

    /// A new buffer for each tensor in order, with its average, or with its weights if it has no
    /// average. This call is collective.
    pub fn averaged(&mut self) -> Result<Vec<Buffer>> {
        self.swap_in_average()?;
        let device = self.model.local.device();
        let copy = |own: &Buffer| Ok(Buffer::from_f32(device, own.dtype(), &own.read_f32()?)?);
        let copies = self.model.weights.iter().map(copy).collect::<Result<Vec<_>>>();
        self.swap_out_average()?;
        self.ranks.all_succeed(copies)
    }

    /// Changes how a group's averages move. Every rank must do the same before the next step.
    pub fn set_average(&mut self, group: &str, average: impl Into<Average>) -> Result {
        Ok(self.model.local.set_average(group, average)?)
    }

    /// Changes how all averages move. Every rank must do the same before the next step.
    pub fn set_average_all(&mut self, average: impl Into<Average>) -> Result {
        Ok(self.model.local.set_average_all(average)?)
    }

    fn put_averages_in(&mut self) -> Result {
        self.ranks.all_succeed(self.model.local.overwrite_with_averages().map_err(Into::into))?;
        self.gather()
    }

    fn put_weights_back(&mut self) -> Result {
        self.set_aside.iter().try_for_each(SetAside::restore)?;
        self.set_aside.clear();
        Ok(())
    }

    /// Refuses a call that would take the averages for the weights.
    pub(super) fn check_not_swapped(&self) -> Result {
        if self.set_aside.is_empty() {
            return Ok(());
        }
        let second = "an average that is swapped in; call `swap_out_average` first".into();
        Err(ErrorKind::Combination { first: "this call".into(), second }.into())
    }
}

impl Drop for Optimizer {
    fn drop(&mut self) {
        if let Err(error) = self.put_weights_back() {
            eprintln!("cubestep: the weights could not be put back for their averages: {error}");
        }
    }
}
