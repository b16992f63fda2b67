//! Walks over a module: to list its parameters, to take their tensors out, and to put new ones in.

use std::collections::HashSet;

use burn::backend::TensorMetadata;
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{GradientCheckpointingStrategy, Tensor};
use burn_cubecl::{Cube, CubeDevice};
use rustc_hash::FxHashMap;

use crate::Parameter;
use crate::bridge::Primitive;
use crate::error::{Error, Result};
use crate::update::dtype_of;

/// The tensor's primitive and type, if cubestep takes that, on a CubeCL backend, and on `device` if that is given.
fn primitive<const D: usize>(
    tensor: Tensor<D>,
    path: &str,
    device: Option<&CubeDevice>,
) -> Result<(Primitive, cubestep::DType)> {
    let dtype =
        dtype_of(tensor.dtype()).ok_or_else(|| Error::ElementType(path.into(), tensor.dtype()))?;
    let primitive = tensor
        .without_autodiff()
        .try_into_primitive::<Cube>()
        .map_err(|_| Error::Backend(path.into()))?;
    match device {
        Some(device) if *device != primitive.device() => Err(Error::Device(path.into())),
        _ => Ok((primitive, dtype)),
    }
}

/// The names from the model down to where a walk is, joined by dots.
#[derive(Default)]
struct Trail {
    text: String,
    lengths: Vec<usize>,
}

impl Trail {
    fn enter(&mut self, name: &str) {
        self.lengths.push(self.text.len());
        if self.lengths.len() > 1 {
            self.text.push('.');
        }
        self.text.push_str(name);
    }

    fn exit(&mut self) {
        self.text.truncate(self.lengths.pop().unwrap_or(0));
    }
}

#[derive(Default)]
struct Survey {
    path: Trail,
    seen: HashSet<ParamId>,
    /// Each parameter that requires a gradient, and its device.
    trained: Vec<Result<(Parameter, CubeDevice)>>,
    first_frozen: Option<Result<CubeDevice>>,
}

impl ModuleVisitor for Survey {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.enter(name);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.exit();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let (tensor, path) = (param.val(), self.path.text.clone());
        let (trained, shape) = (tensor.is_require_grad(), tensor.shape());
        let found =
            primitive(tensor, &path, None).map(|(primitive, dtype)| (primitive.device(), dtype));
        if !trained {
            self.first_frozen.get_or_insert(found.map(|(device, _)| device));
        } else if self.seen.insert(param.id) {
            self.trained
                .push(found.map(|(device, dtype)| (Parameter { path, shape, dtype }, device)));
        }
    }
}

/// The model's device, and its parameters that require a gradient. A tied one has its first path.
pub(crate) fn survey(model: &impl Module) -> Result<(CubeDevice, Vec<Parameter>)> {
    let mut survey = Survey::default();
    model.visit(&mut survey);
    let trained = survey.trained.into_iter().collect::<Result<Vec<_>>>()?;
    let device = match trained.first() {
        Some((_, device)) => device.clone(),
        None => survey.first_frozen.ok_or(Error::NoParameters)??,
    };
    match trained.iter().find(|(_, own)| *own != device) {
        Some((parameter, _)) => Err(Error::Device(parameter.path.clone())),
        None => Ok((device, trained.into_iter().map(|(parameter, _)| parameter).collect())),
    }
}

/// What autodiff knew of a tensor, which a new tensor in its place must get.
#[derive(Clone, Copy)]
struct Tracking {
    require_grad: bool,
    distributed: bool,
    /// `None` without autodiff.
    checkpointing: Option<GradientCheckpointingStrategy>,
}

impl Tracking {
    fn of<const D: usize>(tensor: &Tensor<D>) -> Self {
        let checkpointing = tensor.gradient_checkpointing_strategy();
        // Without autodiff, `is_distributed` panics.
        Self {
            require_grad: tensor.is_require_grad(),
            distributed: checkpointing.is_some() && tensor.is_distributed(),
            checkpointing,
        }
    }

    fn restore<const D: usize>(self, tensor: Tensor<D>, id: ParamId) -> Tensor<D> {
        let Some(strategy) = self.checkpointing else { return tensor };
        let tensor = Tensor::from_inner(tensor).with_gradient_checkpointing_strategy(strategy);
        let tensor = if self.require_grad { tensor.require_grad() } else { tensor };
        if self.distributed { tensor.set_distributed(id) } else { tensor }
    }
}

/// The parameters that have a gradient, taken out of their model so that nothing there holds them.
#[derive(Default)]
pub(crate) struct Taken {
    pub parameters: Vec<(ParamId, Parameter)>,
    pub weights: Vec<Primitive>,
    pub grads: Vec<Primitive>,
    /// The first parameter that could not be taken.
    pub error: Option<Error>,
    places: FxHashMap<ParamId, Place>,
}

struct Place {
    /// In the lists of [`Taken`].
    index: usize,
    tracking: Tracking,
    /// Whether the model has the parameter more than once.
    tied: bool,
}

struct Take<'a> {
    device: &'a CubeDevice,
    path: Trail,
    grads: GradientsParams,
    /// For each rank, a tensor that stands in the model meanwhile.
    stand_ins: GradientsParams,
    taken: Taken,
}

impl Take<'_> {
    fn take<const D: usize>(&mut self, id: ParamId, tensor: &Tensor<D>, grad: Tensor<D>) -> Result {
        let (path, shape) = (self.path.text.clone(), tensor.shape());
        if grad.dims() != tensor.dims() {
            return Err(Error::Shape(path, shape.to_vec(), grad.dims().to_vec()));
        }
        let (weights, dtype) = primitive(tensor.clone(), &path, Some(self.device))?;
        self.taken.grads.push(primitive(grad, &path, Some(self.device))?.0);
        let place =
            Place { index: self.taken.weights.len(), tracking: Tracking::of(tensor), tied: false };
        self.taken.places.insert(id, place);
        self.taken.weights.push(weights);
        self.taken.parameters.push((id, Parameter { path, shape, dtype }));
        Ok(())
    }

    fn stand_in<const D: usize>(&mut self, like: &Tensor<D>) -> Tensor<D> {
        let rank = ParamId::from(D as u64);
        self.stand_ins.get(rank).unwrap_or_else(|| {
            let tensor = Tensor::<D>::empty([1; D], &like.device().without_autodiff());
            self.stand_ins.register(rank, tensor.clone());
            tensor
        })
    }
}

impl ModuleMapper for Take<'_> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.enter(name);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.exit();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (id, tensor, mapper) = param.consume();
        // A tied parameter comes again, with its gradient gone.
        if let Some(place) = self.taken.places.get_mut(&id) {
            place.tied = true;
        } else if let Some(Err(error)) =
            self.grads.remove(id).map(|grad| self.take(id, &tensor, grad))
        {
            self.taken.error.get_or_insert(error);
        }
        let tensor =
            if self.taken.places.contains_key(&id) { self.stand_in(&tensor) } else { tensor };
        Param::from_mapped_value(id, tensor, mapper)
    }
}

/// Takes the parameters that `grads` has a gradient for. The model is unusable until [`Taken::put_back`].
pub(crate) fn take<M: Module>(model: M, grads: GradientsParams, device: &CubeDevice) -> (M, Taken) {
    let mut take = Take {
        device,
        path: Trail::default(),
        grads,
        stand_ins: GradientsParams::new(),
        taken: Taken::default(),
    };
    (model.map(&mut take), take.taken)
}

struct PutBack {
    places: FxHashMap<ParamId, Place>,
    weights: Vec<Option<Primitive>>,
    /// The tied ones that are in the model again, since each must be one node of the autodiff graph.
    tied: GradientsParams,
}

impl ModuleMapper for PutBack {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let id = param.id;
        let Some(place) = self.places.get(&id) else { return param };
        let Some(weights) = self.weights[place.index].take() else {
            return param.map(|stand_in| self.tied.get(id).unwrap_or(stand_in));
        };
        let tensor = place.tracking.restore(Tensor::<D>::from_primitive::<Cube>(weights), id);
        if place.tied {
            self.tied.register(id, tensor.clone());
        }
        param.map(|_| tensor)
    }
}

impl Taken {
    /// Puts what `weights` now holds in the places that they were taken from.
    pub fn put_back<M: Module>(self, model: M) -> M {
        let weights = self.weights.into_iter().map(Some).collect();
        model.map(&mut PutBack { places: self.places, weights, tied: GradientsParams::new() })
    }
}
