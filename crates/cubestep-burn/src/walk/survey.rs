//! Lists a module's parameters.

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::{Flag, Module, ModuleVisitor, Param, ParamId};
use burn::tensor::{Bool, Device, Int, Tensor};
use burn_cubecl::{Cube, CubeDevice};
use rustc_hash::FxHashMap;

use super::{Parameter, Trail, primitive};
use crate::error::{Error, Result};
use crate::tensors::{Bridge, Primitive, primitive_of};

/// A model's float parameters. A tied parameter is listed once, with its first path.
#[derive(Default)]
pub(crate) struct Survey {
    /// Those that require a gradient.
    pub trained: Vec<Parameter>,
    /// The others, if they could be trained.
    pub frozen: Vec<Parameter>,
    /// Each place in the model that has one of these parameters.
    pub places: Vec<Place>,
}

pub(crate) struct Place {
    pub parameter: Parameter,
    /// The path of the parameter's first place.
    pub first_path: String,
    /// The name that PyTorch has for such a place.
    pub torch_name: String,
}

/// One device, as Burn's tensors have it and as its backend does.
pub(crate) type Devices = (Device, CubeDevice);

#[derive(Default)]
struct Surveyor {
    trail: Trail,
    /// `None` for the variant of an enum, which PyTorch's names lack.
    torch_names: Vec<Option<String>>,
    first_paths: FxHashMap<(ParamId, bool), String>,
    survey: Survey,
    /// The device of the first trained parameter, and of the first frozen one.
    device: Option<Devices>,
    frozen_device: Option<Result<Devices>>,
    error: Option<Error>,
}

impl Surveyor {
    fn note<const D: usize>(&mut self, param: &Param<Tensor<D>>) -> Result {
        let (tensor, survey) = (param.val(), &mut self.survey);
        let (is_trained, device) = (tensor.is_require_grad(), tensor.device().without_autodiff());
        let (parameter, weights) = match self.trail.parameter(param.id, tensor) {
            Err(error) if !is_trained => {
                self.frozen_device.get_or_insert(Err(error));
                return Ok(());
            }
            found => found?,
        };
        let own = (device, weights.device());
        if !is_trained {
            self.frozen_device.get_or_insert(Ok(own));
        } else if self.device.get_or_insert(own).1 != weights.device() {
            return Err(Error::Device(parameter.path));
        }
        let first_path = self.first_paths.entry((param.id, is_trained)).or_insert_with(|| {
            if is_trained { &mut survey.trained } else { &mut survey.frozen }
                .push(parameter.clone());
            parameter.path.clone()
        });
        let names: Vec<_> = self.torch_names.iter().flatten().map(String::as_str).collect();
        survey.places.push(Place {
            parameter,
            first_path: first_path.clone(),
            torch_name: names.join("."),
        });
        Ok(())
    }
}

impl ModuleVisitor for Surveyor {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.trail.enter(name, container);
        self.torch_names.push(match (name, container) {
            _ if container.starts_with("Enum:") => None,
            ("gamma", _) if container.ends_with("Norm") => Some("weight".into()),
            ("beta", _) if container.ends_with("Norm") => Some("bias".into()),
            ("alpha", "Struct:PRelu") => Some("weight".into()),
            _ => Some(name.into()),
        });
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.trail.exit();
        self.torch_names.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if self.error.is_none() {
            self.error = self.note(param).err();
        }
    }
}

impl Survey {
    /// The survey of `model`, and the one device of its trained parameters.
    pub fn of(model: &impl Module) -> Result<(Self, Devices)> {
        let mut surveyor = Surveyor::default();
        model.visit(&mut surveyor);
        let Surveyor { survey, device, frozen_device, error, .. } = surveyor;
        error.map_or(Ok(()), Err)?;
        Ok((survey, device.map(Ok).or(frozen_device).ok_or(Error::NoParameters)??))
    }

    /// The frozen parameters come first. So in a map by id, a trained one replaces its frozen clone.
    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.frozen.iter().chain(&self.trained)
    }
}

/// The float tensors in `model` that require a gradient.
pub(crate) fn trained(model: &impl Module) -> FxHashMap<ParamId, Primitive> {
    floats(model, true)
}

/// The float tensors in `model` that require no gradient: frozen parameters and running statistics.
pub(crate) fn untrained(model: &impl Module) -> FxHashMap<ParamId, Primitive> {
    floats(model, false)
}

fn floats(model: &impl Module, is_trained: bool) -> FxHashMap<ParamId, Primitive> {
    struct Floats(FxHashMap<ParamId, Primitive>, bool);
    impl ModuleVisitor for Floats {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if param.is_require_grad() == self.1 {
                self.0.extend(primitive(param.base(), "").map(|(tensor, _)| (param.id, tensor)));
            }
        }
    }
    let mut floats = Floats(FxHashMap::default(), is_trained);
    model.visit(&mut floats);
    floats.0
}

/// Which tensor each place of a model has, if that can be told, and whether the place is trained or its flag is on.
#[derive(PartialEq)]
pub(crate) struct Identities(Vec<(Option<u64>, bool)>);

impl Identities {
    pub fn of(model: &impl Module) -> Self {
        let mut identities = Self(Vec::new());
        model.visit(&mut identities);
        identities
    }

    fn push(&mut self, tensor: DispatchTensor, is_trained: bool) {
        self.0.push((primitive_of(tensor).as_ref().map(Cube::identity), is_trained));
    }
}

impl ModuleVisitor for Identities {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.push(param.val().without_autodiff().into_dispatch(), param.is_require_grad());
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.push(param.val().without_autodiff().into_dispatch(), false);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.push(param.val().without_autodiff().into_dispatch(), false);
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.0.push((None, flag.is_enabled()));
    }
}
