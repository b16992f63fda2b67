//! One rank's optimizer.

mod persist;
mod stepping;

use std::collections::HashMap;

use cubestep::{Buffer, DisjointRanges, ErrorKind, Rule};

use crate::error::Result;
use crate::exchange::Exchange;
use crate::ranks::Ranks;

/// One rank's share of an optimizer, from [`Config::init`](crate::Config::init).
///
/// The calls that step, report, swap, save and load are collective: all ranks must call them in the same order, and
/// with the same settings. Each call succeeds on all ranks, or fails on all ranks.
pub struct Optimizer {
    exchange: Box<dyn Exchange>,
    /// The optimizer of this rank's piece of every tensor, which may be empty. It updates the caller's weights.
    local: cubestep::Optimizer,
    /// The length of each whole tensor, and the index of each name.
    lengths: Vec<usize>,
    indices: HashMap<String, usize>,
    /// The gradients that have been handed over for the next step, and their memory by tensor.
    grads: Vec<Option<Buffer>>,
    occupied: DisjointRanges<usize>,
    /// A tensor whose gradient was refused, and the tensor whose gradient it overlaps. The next step must fail.
    overlap: Option<[usize; 2]>,
    ranks: Ranks,
}

impl Optimizer {
    pub(crate) fn new(
        ranks: Ranks,
        exchange: Box<dyn Exchange>,
        local: cubestep::Optimizer,
        lengths: Vec<usize>,
    ) -> Self {
        let indices = local.parts().iter().map(|part| part.name().into()).zip(0..).collect();
        Self {
            exchange,
            local,
            indices,
            grads: vec![None; lengths.len()],
            lengths,
            occupied: DisjointRanges::default(),
            overlap: None,
            ranks,
        }
    }

    /// Checks that all ranks are making `call` with the same settings, and that `checked` is `Ok` on every rank.
    fn begin<T>(&self, call: &str, checked: Result<T>) -> Result<T> {
        let checked = self.exchange.check().and(checked);
        let described = checked.and_then(|value| Ok((value, self.local.describe()?)));
        let agreed = self.ranks.all_succeed(described).and_then(|(value, settings)| {
            let lines = [vec![format!("a call of {call}")], settings].concat();
            self.ranks.all_agree(&lines).map(|()| value)
        });
        agreed.inspect_err(|_| self.exchange.catch_up(&self.ranks))
    }

    /// [`begin`](Self::begin), for a call that would wait for gradients which the other ranks have not sent yet.
    fn begin_between_steps<T>(&self, call: &str, checked: impl FnOnce() -> Result<T>) -> Result<T> {
        let (first, second) =
            (format!("`{call}`"), "gradients that are handed over; take the step first".into());
        self.begin(
            call,
            if self.grads.iter().all(Option::is_none) {
                checked()
            } else {
                Err(ErrorKind::Combination { first, second }.into())
            },
        )
    }

    fn gather(&self) -> Result {
        self.ranks.all_succeed(self.exchange.gather(&self.ranks))
    }

    /// Gives every rank the averages in place of the weights, as [`cubestep::Optimizer::swap_in_average`] does. This
    /// call is collective.
    pub fn swap_in_average(&mut self) -> Result {
        self.swap("swap_in_average", cubestep::Optimizer::swap_in_average)
    }

    /// Gives every rank the weights back, with the same bits. This call is collective.
    pub fn swap_out_average(&mut self) -> Result {
        self.swap("swap_out_average", cubestep::Optimizer::swap_out_average)
    }

    fn swap(
        &mut self,
        call: &str,
        swap: fn(&mut cubestep::Optimizer) -> cubestep::Result<()>,
    ) -> Result {
        self.begin_between_steps(call, || Ok(()))?;
        self.ranks.all_succeed(swap(&mut self.local).map_err(Into::into))?;
        self.gather()
    }

    /// The optimizer of this rank's share. Use it to read the state, the footprint, the groups or the loss scale.
    pub fn local(&self) -> &cubestep::Optimizer {
        &self.local
    }

    /// Sets a group's learning rate. Every rank must set the same rate before the next step.
    pub fn set_lr(&mut self, group: &str, lr: f64) -> Result {
        Ok(self.local.set_lr(group, lr)?)
    }

    /// Replaces a group's settings. Every rank must give the same settings before the next step.
    pub fn set_group(&mut self, name: &str, rule: impl Rule) -> Result {
        Ok(self.local.set_group(name, rule)?)
    }

    /// Changes the decay of a group's average. Every rank must set the same decay before the next step.
    pub fn set_average(&mut self, group: &str, decay: f64) -> Result {
        Ok(self.local.set_average(group, decay)?)
    }

    /// Multiplies the mean gradient as it is read. Every rank must set the same scale before the next step.
    pub fn set_grad_scale(&mut self, grad_scale: f64) -> Result {
        Ok(self.local.set_grad_scale(grad_scale)?)
    }

    /// Changes the norm that the mean gradient is clipped to. Every rank must set the same norm before the next step.
    pub fn set_max_grad_norm(&mut self, max_norm: f64) -> Result {
        Ok(self.local.set_max_grad_norm(max_norm)?)
    }
}

impl std::fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Optimizer")
            .field("rank", &self.ranks.own())
            .field("local", &self.local)
            .finish_non_exhaustive()
    }
}
