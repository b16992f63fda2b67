//! Carries cubestep's state in a `Learner`'s own checkpoints.
//!
//! A `Learner` saves the record of its `ModuleOptimizer`, which holds a state for each parameter that it has
//! stepped. Ours steps one placeholder, whose state is a whole cubestep checkpoint, in pieces.

use std::io::Cursor;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use burn::module::{Module, ParamGroup};
use burn::optim::{DynOptimizer, DynState, ModuleOptimizer, SgdConfig, StateSink, StateSource};
use burn::tensor::kind::BridgeTensor;
use burn::tensor::{Bytes, DType, Device, Tensor, TensorData};
use cubestep::SaveOptions;
use rustc_hash::FxHashMap;

use super::support::{introduce, pieces};
use crate::error::{Error, Result, or_stop};
use crate::optimizer::{
    AdamState, Joined, MOMENTS, Optimizer, PLACEHOLDER, TIME, piece_name, take_pieces,
};
use crate::tensors::locked;
use crate::walk::Census;

#[derive(Clone)]
pub(super) struct Carrier {
    optimizer: Arc<Mutex<Optimizer>>,
    /// The placeholder's weights and gradient.
    number: Arc<Mutex<Tensor<1>>>,
    /// Whether the placeholder had a state at its last step. It loses it when the `Learner` loads a record that lacks it.
    had_state: Arc<AtomicBool>,
    /// What the `Learner` has loaded from the record of one of Burn's own optimizers. It has no paths yet.
    foreign: Arc<Mutex<Vec<AdamState>>>,
}

impl Carrier {
    /// The carrier of `optimizer`, and the `ModuleOptimizer` for the `Learner`.
    pub fn new(optimizer: Arc<Mutex<Optimizer>>) -> (Self, ModuleOptimizer) {
        let number = Arc::new(Mutex::new(Tensor::zeros([1], &locked(&optimizer).device)));
        let carrier =
            Self { optimizer, number, had_state: Arc::default(), foreign: Arc::default() };
        let mut burns =
            SgdConfig::new().init().with_group(ParamGroup::all(), carrier.clone(), None);
        carrier.step_placeholder(&mut burns);
        (carrier, burns)
    }

    /// Returns whether `burns` had a state for the placeholder. Afterwards it has.
    fn step_placeholder(&self, burns: &mut ModuleOptimizer) -> bool {
        introduce(burns, PLACEHOLDER.into(), &locked(&self.number));
        self.had_state.load(Ordering::Relaxed)
    }

    /// Before the first step after a record without cubestep's state: takes over the state of Burn's Adam or AdamW.
    /// If the record has neither, the program must have loaded the state itself.
    pub fn check_resumed(&self, burns: &mut ModuleOptimizer, model: &impl Module) -> Result {
        if self.step_placeholder(burns) {
            return Ok(());
        }
        let states = std::mem::take(&mut *locked(&self.foreign));
        let mut optimizer = locked(&self.optimizer);
        if states.iter().any(|state| state.time.is_some()) {
            let (census, _) = Census::of(model)?;
            let paths: FxHashMap<_, _> =
                census.parameters().map(|parameter| (parameter.id, &parameter.path)).collect();
            let placed = |state: AdamState| {
                Some(AdamState { path: paths.get(&state.id)?.to_string(), ..state })
            };
            optimizer.import_states(states.into_iter().filter_map(placed).collect())?;
        } else if !optimizer.was_loaded {
            return Err(Error::NoState);
        }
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
        state: Option<DynState>,
    ) -> (BridgeTensor, Option<DynState>) {
        self.had_state.store(state.is_some(), Ordering::Relaxed);
        (tensor, Some(DynState::create((), 1)))
    }

    fn to_device_dyn(&self, state: DynState, _: &Device) -> DynState {
        state
    }

    fn state_flatten(&self, prefix: &str, _: &DynState, out: &mut StateSink) {
        let optimizer = locked(&self.optimizer);
        or_stop(optimizer.engine.settle());
        let saved = optimizer.inner().to_bytes(&optimizer.with_notes(SaveOptions::new().compact()));
        let bytes = or_stop(saved.map_err(Error::from));
        let bytes = Bytes::from_bytes_vec(bytes).shared();
        for (index, range) in pieces(0..bytes.len() as u64).enumerate() {
            let piece = bytes.view(range.start as usize, range.end as usize);
            let piece = piece.expect("shared bytes have a view of any range within them");
            let len = piece.len();
            let data = TensorData::from_bytes(piece, [len], DType::U8);
            out.push_tensor(prefix, &piece_name(index), data);
        }
    }

    fn state_unflatten(
        &self,
        _: usize,
        prefix: &str,
        source: &mut StateSource,
        _: &Device,
    ) -> Option<DynState> {
        let carried = take_pieces(|name| source.take_tensor(prefix, name));
        if carried.is_empty() {
            locked(&self.foreign).push(AdamState {
                id: prefix.parse::<u64>().ok()?.into(),
                path: String::new(),
                time: source.take_scalar(prefix, TIME).and_then(|time| time.try_into().ok()),
                moments: MOMENTS.map(|(array, _)| source.take_tensor(prefix, array)),
            });
            return None;
        }
        let parts = carried.iter().map(|piece| {
            let bytes = piece.as_bytes();
            (Cursor::new(bytes), 0..bytes.len() as u64)
        });
        or_stop(locked(&self.optimizer).import_carried(Joined::new(parts.collect())));
        Some(DynState::create((), 1))
    }
}
