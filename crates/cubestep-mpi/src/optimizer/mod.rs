//! One rank's optimizer.

mod average;
mod persist;
mod stepping;

use cubestep::adapter::{DeviceExt, DisjointRanges, OptimizerExt};
use cubestep::{AnyRule, Buffer, ErrorKind, Overview};
use mpi::collective::SystemOperation;

use crate::error::Result;
use crate::exchange::{Exchange, Setup};
use crate::model::{Model, Tensor};
use crate::ranks::Ranks;

/// One rank's share of an optimizer, from [`Config::init`](crate::Config::init).
///
/// The calls that step, report, swap, save and load are collective: all ranks must call them in the same order, and
/// with the same settings. Each call succeeds on all ranks, or fails on all ranks.
pub struct Optimizer {
    exchange: Box<dyn Exchange>,
    setup: Setup,
    model: Model,
    /// The gradients that have been handed over for the next step, and their memory by tensor.
    grads: Vec<Option<Buffer>>,
    occupied: DisjointRanges<usize>,
    /// A tensor whose gradient was refused, and the tensor whose gradient it overlaps. The next step must fail.
    overlap: Option<[usize; 2]>,
    /// The weights, while their averages are swapped in.
    set_aside: Vec<average::SetAside>,
    /// Whether a call has failed halfway, so that the ranks may hold different state.
    is_torn: bool,
    ranks: Ranks,
}

impl Optimizer {
    pub(crate) fn new(ranks: Ranks, setup: Setup, model: Model) -> Result<Self> {
        Ok(Self {
            exchange: setup.connect(&ranks, &model.local, &model.shares, &model.weights)?,
            setup,
            grads: vec![None; model.weights.len()],
            model,
            occupied: DisjointRanges::default(),
            overlap: None,
            set_aside: Vec::new(),
            is_torn: false,
            ranks,
        })
    }

    /// Adds tensors between steps, with what the recipe chooses for them, and gives every rank their
    /// weights on rank 0. A step then takes their gradients after those of the earlier tensors. This
    /// call is collective.
    pub fn add(&mut self, tensors: impl IntoIterator<Item = Tensor>) -> Result {
        let tensors = Tensor::list(tensors);
        let joining = self.begin_between_steps("add", || {
            self.check_can_train()?;
            self.model.check_no_sums()?;
            self.model.plan_more(tensors)
        })?;
        self.ranks.all_agree(&joining.describe())?;
        let added = self.model.join(joining, self.ranks.own());
        // If every rank has refused the tensors, nothing has changed.
        let count = self.ranks.reduce(vec![u8::from(added.is_ok())], SystemOperation::max())?;
        self.is_torn = count[0] != 0;
        self.ranks.all_succeed(added)?;
        let Model { local, shares, weights, .. } = &self.model;
        self.grads = vec![None; weights.len()];
        self.exchange = self.setup.connect(&self.ranks, local, shares, weights)?;
        self.is_torn = false;
        Ok(())
    }

    /// A graph would replay a rank's own work without the exchange between the ranks.
    fn check_not_capturing(&self) -> Result {
        if !self.model.local.device().is_capturing() {
            return Ok(());
        }
        let second = "the capture of a graph; step outside the capture".into();
        Err(ErrorKind::Combination { first: "a sharded step".into(), second }.into())
    }

    /// Refuses a step or a save while the weights or the state are not what training has left.
    fn check_can_train(&self) -> Result {
        self.check_not_swapped()?;
        self.check_not_capturing()?;
        if !self.is_torn {
            return Ok(());
        }
        Err(ErrorKind::Misuse {
            cause: "a load or an `add` has failed halfway, so the ranks may hold different state"
                .into(),
            remedy: "load a checkpoint, or after `add`, make a new optimizer".into(),
        }
        .into())
    }

    /// Checks that all ranks are making `call` with the same settings, and that `checked` is `Ok` on every rank.
    fn begin<T>(&self, call: &str, checked: Result<T>) -> Result<T> {
        let checked = self.exchange.check().and(checked);
        let described = checked.and_then(|value| Ok((value, self.model.local.describe()?)));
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

    /// The optimizer of this rank's share. Use it to read the state, the footprint, the groups or the loss scale.
    pub fn local(&self) -> &cubestep::Optimizer {
        &self.model.local
    }

    /// What each tensor is trained with. The bytes are those of this rank's share.
    pub fn overview(&self) -> Overview {
        self.model.local.overview()
    }

    /// The one rate, which is the default group's.
    pub fn learning_rate(&self) -> f64 {
        self.model.local.learning_rate()
    }

    /// Sets the one rate, and moves the rate of every tensor in proportion. Every rank must set the
    /// same rate before the next step.
    pub fn set_learning_rate(&mut self, lr: f64) -> Result {
        Ok(self.model.local.set_learning_rate(lr)?)
    }

    /// Sets a group's learning rate. Every rank must set the same rate before the next step.
    pub fn set_lr(&mut self, group: &str, lr: f64) -> Result {
        Ok(self.model.local.set_lr(group, lr)?)
    }

    /// Replaces a group's settings. Every rank must give the same settings before the next step.
    pub fn set_group(&mut self, name: &str, rule: impl Into<AnyRule>) -> Result {
        Ok(self.model.local.set_group(name, rule)?)
    }

    /// For an [adapter](cubestep::adapter): see [`OptimizerExt::set_group_but_rate`].
    pub fn set_group_but_rate(&mut self, name: &str, rule: impl Into<AnyRule>) -> Result {
        Ok(self.model.local.set_group_but_rate(name, rule)?)
    }

    /// Multiplies the mean gradient as it is read. Every rank must set the same scale before the next step.
    pub fn set_grad_scale(&mut self, grad_scale: f64) -> Result {
        Ok(self.model.local.set_grad_scale(grad_scale)?)
    }

    /// Changes the norm that the mean gradient is clipped to. Every rank must set the same norm before the next step.
    pub fn set_max_grad_norm(&mut self, max_norm: f64) -> Result {
        Ok(self.model.local.set_max_grad_norm(max_norm)?)
    }
}

impl std::fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Optimizer")
            .field("rank", &self.ranks.own())
            .field("local", &self.model.local)
            .finish_non_exhaustive()
    }
}
