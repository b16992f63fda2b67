//! The settings of a sharded optimizer. They are checked only in `init`, where all ranks learn of an
//! error.

use std::time::Duration;

use cubestep::{AnyRule, Device, ErrorKind, Groups, Recipe, Selector};
use mpi::traits::Communicator;

use crate::error::Result;
use crate::exchange::{Setup, Transport};
use crate::model::{Model, Tensor};
use crate::optimizer::Optimizer;
use crate::ranks::{Ranks, check_world};

/// What an [`Optimizer`] is made from: a [`Recipe`], with the same calls, and the way in which the ranks
/// exchange their numbers. Skipping is always on.
#[derive(Clone, Debug)]
pub struct Config {
    recipe: Recipe,
    setup: Setup,
}

impl Config {
    /// `rule` for the default group.
    pub fn new(rule: impl Into<AnyRule>) -> Self {
        Recipe::new(rule).into()
    }

    cubestep::adapter::recipe_methods!(Selector);

    /// Adds a group with no selector. A tensor joins the group by [naming](Tensor::group) it.
    #[must_use]
    pub fn group(self, name: &str, rule: impl Into<AnyRule>) -> Self {
        Self { recipe: self.recipe.group(name, rule), ..self }
    }

    /// Chooses how gradients and weights travel. The default is through the host.
    #[must_use]
    pub fn transport(mut self, transport: Transport) -> Self {
        self.setup.transport = transport;
        self
    }

    /// Sets the length of a *bucket*, which is the elements that are sent at a time: up to 2^28. The default is 2^22
    /// through the host, and 2^25 with NCCL.
    #[must_use]
    pub fn bucket_len(mut self, len: usize) -> Self {
        self.setup.bucket_len = Some(len);
        self
    }

    /// Sets how long a rank waits for the others, before it returns [`Error::Timeout`](crate::Error::Timeout). Allow
    /// for the longest that one rank works alone, as when it evaluates or writes its share of a checkpoint. By default
    /// a rank waits for ever through the host, and for 30 minutes with NCCL.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.setup.timeout = Some(timeout);
        self
    }

    /// Makes this rank's optimizer, and gives every rank the weights of rank 0.
    ///
    /// All ranks of `communicator` must make this call. If the ranks differ in their tensors, in the tensors' order
    /// or in any setting, or if one rank fails, every rank gets an error. Drop the optimizer before MPI's
    /// `Universe`.
    ///
    /// It is an error if the launcher has started more processes than MPI's world holds, as the
    /// `mpirun` of another MPI library does. `communicator` may be any part of the world.
    pub fn init(
        self,
        communicator: &impl Communicator,
        device: &Device,
        tensors: impl IntoIterator<Item = Tensor>,
    ) -> Result<Optimizer> {
        let Self { recipe, setup } = self;
        let ranks = Ranks::new(communicator, setup.chosen_timeout())?;
        ranks.all_succeed(check_world())?;
        let plan = || {
            let of_setup = setup.checked()?;
            let model = Model::new(device, recipe, ranks.count())?;
            let joining = model.plan_first(Tensor::list(tensors))?;
            let lines = [model.local.describe()?, of_setup.into(), joining.describe()].concat();
            Ok((model, joining, lines))
        };
        let (mut model, joining, lines) = ranks.all_succeed(plan())?;
        ranks.all_agree(&lines)?;
        ranks.all_succeed(model.join(joining, ranks.own()))?;
        Optimizer::new(ranks, setup, model)
    }

    /// For an [adapter](cubestep::adapter) that cannot call [`init`](Self::init): makes the other ranks'
    /// call fail with `reason`, so that they do not wait.
    pub fn refuse_init(self, communicator: &impl Communicator, reason: String) {
        let refusal = Err::<(), _>(ErrorKind::Device { reason }.into());
        drop(
            Ranks::new(communicator, self.setup.chosen_timeout())
                .and_then(|ranks| ranks.all_succeed(refusal)),
        );
    }
}

impl From<Recipe> for Config {
    fn from(recipe: Recipe) -> Self {
        Self { recipe, setup: Setup::default() }
    }
}

impl From<Groups> for Config {
    fn from(groups: Groups) -> Self {
        Recipe::from(groups).into()
    }
}
