//! Serves a model's own `optimize` with cubestep's step.
//!
//! That hook calls a `ModuleOptimizer`, which asks for one new tensor at a time and needs each answer at once. So
//! at the first question the relay takes the whole step, on the gradients that the hook was given. It then checks
//! that each question is the one that it has answered.
//!
//! A hook may change gradients, weights or rates before it steps. If the step measures nothing, tensors do not
//! depend on one another, and the relay then steps each tensor as it comes. That is how a run begins, until the hook
//! has been seen to change nothing. If the step does measure, it cannot be taken in pieces, and the run stops.

use std::sync::{Arc, Mutex};

use burn::backend::TensorMetadata;
use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Module, ParamGroup, ParamId};
use burn::optim::{
    DynOptimizer, DynState, GradientsParams, ModuleOptimizer, SgdConfig, StateSink, StateSource,
};
use burn::tensor::kind::BridgeTensor;
use burn::tensor::{Device, Tensor};
use burn_cubecl::Cube;
use rustc_hash::{FxHashMap, FxHashSet};

use super::support::introduce;
use crate::error::{Error, Result, or_stop};
use crate::optimizer::{JobKind, Optimizer, rates};
use crate::tensors::{Bridge, Primitive, locked, tensor_of};
use crate::walk::{self, Gathered, Parameter};

pub(super) struct Relay {
    hook: Hook,
    burns: Mutex<Burns>,
}

/// The optimizer that the model's hook is given. Its state for each parameter is that parameter's id.
struct Burns {
    optimizer: ModuleOptimizer,
    introduced: FxHashSet<ParamId>,
    /// Whether the model's hook has always stepped just what it was given. `None` before its first step.
    is_plain: Option<bool>,
}

#[derive(Clone)]
struct Hook {
    optimizer: Arc<Mutex<Optimizer>>,
    phase: Arc<Mutex<Phase>>,
}

enum Phase {
    Idle,
    Introducing(ParamId),
    Stepping(Box<HookCall>),
}

/// One call of the model's hook.
struct HookCall {
    /// What the hook was given, with the identities of each parameter's weights and gradient.
    given: Gathered,
    identities: Vec<[u64; 2]>,
    rates: Vec<f64>,
    /// The parameters that had no gradient.
    others: Vec<Parameter>,
    /// Into `given`, and on into `others`.
    indices: FxHashMap<ParamId, usize>,
    is_measured: bool,
    may_step_whole: bool,
    /// The new weights that have not been asked for yet, once the whole step has been taken.
    answers: Option<Vec<Option<Primitive>>>,
    questions: usize,
    /// The slots of the parameters that have been stepped.
    stepped: Vec<usize>,
    is_plain: bool,
}

impl Relay {
    pub fn new(optimizer: Arc<Mutex<Optimizer>>) -> Self {
        let hook = Hook { optimizer, phase: Arc::new(Mutex::new(Phase::Idle)) };
        let optimizer = SgdConfig::new().init().with_group(ParamGroup::all(), hook.clone(), None);
        Self {
            hook,
            burns: Mutex::new(Burns {
                optimizer,
                introduced: FxHashSet::default(),
                is_plain: None,
            }),
        }
    }

    pub fn optimize<M: Module>(
        &self,
        model: M,
        lr: ModuleLearningRate,
        mut grads: GradientsParams,
        own: impl FnOnce(M, &mut ModuleOptimizer, ModuleLearningRate, GradientsParams) -> M,
    ) -> Result<M> {
        let burns = &mut *locked(&self.burns);
        let mut optimizer = locked(&self.hook.optimizer);
        let (model, mut given, others) = walk::offer(model, &mut grads, &optimizer.device);
        given.error.take().map_or(Ok(()), Err)?;
        optimizer.check_no_sums()?;
        optimizer.check_scaled(&given.parameters)?;
        optimizer.warn_once(&given.parameters, &given.unreached);
        let ids = given.parameters.iter().chain(&others).map(|parameter| parameter.id);
        optimizer.notice(ids.clone());
        let mut number = None;
        for id in ids.clone().filter(|&id| burns.introduced.insert(id)) {
            *locked(&self.hook.phase) = Phase::Introducing(id);
            introduce(
                &mut burns.optimizer,
                id,
                number.get_or_insert_with(|| Tensor::zeros([1], &optimizer.device)),
            );
        }
        let is_measured = optimizer.options().skips_nonfinite();
        drop(optimizer);

        *locked(&self.hook.phase) = Phase::Stepping(Box::new(HookCall {
            identities: given
                .weights
                .iter()
                .zip(&given.grads)
                .map(|(a, b)| [a, b].map(Cube::identity))
                .collect(),
            rates: rates(&lr, &given.parameters),
            indices: ids.zip(0..).collect(),
            given,
            others,
            is_measured,
            may_step_whole: is_measured || burns.is_plain == Some(true),
            answers: None,
            questions: 0,
            stepped: Vec::new(),
            is_plain: true,
        }));
        let model = own(model, &mut burns.optimizer, lr, grads);
        let Phase::Stepping(round) = std::mem::replace(&mut *locked(&self.hook.phase), Phase::Idle)
        else {
            return Ok(model);
        };
        // The hook may have made gradients of its own.
        if round.identities.is_empty() && round.questions == 0 {
            return Err(Error::NoGradients);
        }
        if let Some(index) = round.answers.iter().flatten().position(Option::is_some) {
            return Err(round.refusal("does not step", index));
        }
        if round.questions > 0 {
            let is_plain = round.is_plain && round.questions == round.identities.len();
            burns.is_plain = Some(is_plain && burns.is_plain != Some(false));
            locked(&self.hook.optimizer).move_idle_averages(&model, &round.stepped);
        }
        Ok(model)
    }
}

impl HookCall {
    fn parameter(&self, index: usize) -> &Parameter {
        self.given
            .parameters
            .get(index)
            .unwrap_or_else(|| &self.others[index - self.identities.len()])
    }

    fn refusal(&self, deed: &str, index: usize) -> Error {
        let when = match self.is_measured {
            true => "and clipping or skipping needs the whole step at once",
            false => "unlike in its first steps",
        };
        Error::OwnOptimize(format!("{deed} {:?}, {when}", self.parameter(index).path))
    }

    fn answer(
        &mut self,
        optimizer: &mut Optimizer,
        index: usize,
        lr: f64,
        pair: [BridgeTensor; 2],
    ) -> Result<Primitive> {
        const CHANGES: &str = "changes the gradient, the weights or the rate of";
        let ([weights, grad], path) =
            (pair.map(Tensor::<1>::from_bridge), &self.parameter(index).path);
        walk::check_pair(path, &weights, &grad, &optimizer.device)?;
        let ((weights, dtype), (grad, _)) =
            (walk::primitive(weights, path)?, walk::primitive(grad, path)?);
        let is_as_given = self.identities.get(index)
            == Some(&[&weights, &grad].map(Cube::identity))
            && self.rates[index].to_bits() == lr.to_bits();
        self.is_plain &= is_as_given;
        self.questions += 1;

        if self.questions == 1 && self.may_step_whole {
            // A gradient that only this round holds has been dropped or replaced.
            match self
                .given
                .grads
                .iter()
                .position(Primitive::can_mut)
                .or((!is_as_given).then_some(index))
            {
                Some(changed) if self.is_measured => return Err(self.refusal(CHANGES, changed)),
                Some(_) => {}
                None => {
                    let job = optimizer.job(&self.given.parameters, self.rates.clone())?;
                    self.stepped.extend(&job.tensors);
                    let weights = std::mem::take(&mut self.given.weights);
                    let grads = std::mem::take(&mut self.given.grads);
                    self.answers = Some(
                        optimizer
                            .step_weights(job, weights, grads, None)
                            .into_iter()
                            .map(Some)
                            .collect(),
                    );
                }
            }
        }
        if let Some(answers) = &mut self.answers {
            let answer = answers.get_mut(index).filter(|_| is_as_given).and_then(Option::take);
            return answer.ok_or_else(|| self.refusal(CHANGES, index));
        }
        let parameter =
            Parameter { shape: weights.shape(), dtype, ..self.parameter(index).clone() };
        let mut job = optimizer.job(&[parameter], vec![lr])?;
        self.stepped.extend(&job.tensors);
        if self.questions > 1 {
            job.kind = JobKind::LaterPiece;
        }
        optimizer
            .step_weights(job, vec![weights], vec![grad], None)
            .pop()
            .ok_or_else(Error::failed_input)
    }
}

impl DynOptimizer for Hook {
    fn step_dyn(
        &self,
        _: usize,
        lr: f64,
        tensor: BridgeTensor,
        grad: BridgeTensor,
        state: Option<DynState>,
    ) -> (BridgeTensor, Option<DynState>) {
        let answer = match &mut *locked(&self.phase) {
            Phase::Introducing(id) => return (tensor, Some(DynState::create(*id, 1))),
            Phase::Idle => Err(Error::OwnOptimize(
                "has kept its optimizer, which works only within the hook".into(),
            )),
            Phase::Stepping(round) => match state
                .as_ref()
                .and_then(|state| round.indices.get(state.downcast_ref::<ParamId>()))
            {
                Some(&index) => {
                    round.answer(&mut locked(&self.optimizer), index, lr, [tensor, grad])
                }
                None => Err(Error::OwnOptimize("steps a parameter that is not the model's".into())),
            },
        };
        (Tensor::<1>::from_dispatch(tensor_of(or_stop(answer))).into_bridge(), state)
    }

    fn to_device_dyn(&self, state: DynState, _: &Device) -> DynState {
        state
    }

    fn state_flatten(&self, _: &str, _: &DynState, _: &mut StateSink) {
        or_stop(Err(Error::OwnOptimize("saves its optimizer, which has none of the state".into())))
    }

    fn state_unflatten(
        &self,
        _: usize,
        _: &str,
        _: &mut StateSource,
        _: &Device,
    ) -> Option<DynState> {
        or_stop(Err(Error::OwnOptimize("loads its optimizer, which has none of the state".into())))
    }
}
