//! Carries cubestep's state in a `Learner`'s own checkpoints.
//!
//! A `Learner` saves the record of its `ModuleOptimizer`, which holds a state for each parameter that it has
//! stepped. Ours steps one placeholder, whose state is written as a whole cubestep checkpoint.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use burn::module::{Param, ParamGroup, ParamId};
use burn::optim::{
    DynOptimizer, DynState, GradientsParams, ModuleOptimizer, SgdConfig, StateSink, StateSource,
};
use burn::tensor::kind::BridgeTensor;
use burn::tensor::{DType, Device, Tensor, TensorData};
use cubestep::{Checkpoint, SaveOptions};

use crate::error::Error;
use crate::optimizer::Optimizer;

/// The placeholder's id, and the name of the tensor of bytes in the record.
const PLACEHOLDER: u64 = u64::from_be_bytes(*b"cubestep");
const BYTES: &str = "checkpoint";

/// The optimizer, which the model and the `ModuleOptimizer` share.
#[derive(Clone, Debug)]
pub(crate) struct Carrier {
    optimizer: Arc<Mutex<Optimizer>>,
    /// The placeholder's state. It is dropped when the `Learner` loads a record that lacks it.
    state: Arc<Mutex<Weak<()>>>,
}

/// A hook of `Learner` cannot return an error, and a run that went on would be wrong.
pub(crate) fn stop(error: Error) -> ! {
    panic!("cubestep stops the run: {error}")
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Carrier {
    /// The carrier of `optimizer`, and the `ModuleOptimizer` for the `Learner`.
    pub fn new(optimizer: Optimizer) -> (Self, ModuleOptimizer) {
        let carrier = Self { optimizer: Arc::new(Mutex::new(optimizer)), state: Arc::default() };
        let mut burns =
            SgdConfig::new().init().with_group(ParamGroup::all(), carrier.clone(), None);
        carrier.step_placeholder(&mut burns);
        (carrier, burns)
    }

    pub fn optimizer(&self) -> MutexGuard<'_, Optimizer> {
        locked(&self.optimizer)
    }

    fn step_placeholder(&self, burns: &mut ModuleOptimizer) {
        let (id, number) = (ParamId::from(PLACEHOLDER), self.optimizer().loss_scale());
        let mut grads = GradientsParams::new();
        grads.register(id, number.clone());
        drop(burns.step(0.0, Param::initialized(id, Tensor::from_inner(number)), grads));
    }

    fn new_state(&self) -> DynState {
        let state = Arc::new(());
        *locked(&self.state) = Arc::downgrade(&state);
        DynState::create(state, 1)
    }

    /// Refuses a run that resumed from a record with no state, unless the program loaded the state itself.
    pub fn check_resumed(&self, burns: &mut ModuleOptimizer) -> Result<(), Error> {
        if locked(&self.state).strong_count() > 0 {
            return Ok(());
        }
        if !self.optimizer().was_loaded {
            return Err(Error::NoState);
        }
        self.step_placeholder(burns);
        Ok(())
    }
}

impl DynOptimizer for Carrier {
    fn step_dyn(
        &self,
        _: usize,
        _: f64,
        tensor: BridgeTensor,
        _: BridgeTensor,
        _: Option<DynState>,
    ) -> (BridgeTensor, Option<DynState>) {
        (tensor, Some(self.new_state()))
    }

    fn to_device_dyn(&self, state: DynState, _: &Device) -> DynState {
        state
    }

    fn state_flatten(&self, prefix: &str, _: &DynState, out: &mut StateSink) {
        let saved = self.optimizer().inner().to_bytes(&SaveOptions::new().compact());
        let bytes = saved.unwrap_or_else(|error| stop(error.into()));
        let len = bytes.len();
        out.push_tensor(prefix, BYTES, TensorData::from_bytes_vec(bytes, [len], DType::U8));
    }

    fn state_unflatten(
        &self,
        _: usize,
        prefix: &str,
        source: &mut StateSource,
        _: &Device,
    ) -> Option<DynState> {
        let data = source.take_tensor(prefix, BYTES)?;
        let checkpoint = Checkpoint::from_bytes(data.as_bytes()).map_err(Error::from);
        let restored =
            checkpoint.and_then(|mut checkpoint| self.optimizer().restore(&mut checkpoint));
        restored.unwrap_or_else(|error| stop(error));
        Some(self.new_state())
    }
}
