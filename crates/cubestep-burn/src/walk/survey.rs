//! Lists a module's parameters.

use burn::backend::TensorMetadata;
use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::Tensor;
use burn_cubecl::CubeDevice;
use rustc_hash::FxHashMap;

use super::{Parameter, Trail, primitive};
use crate::error::{Error, Result};
use crate::tensors::Primitive;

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

#[derive(Default)]
struct Surveyor {
    trail: Trail,
    /// `None` for the variant of an enum, which PyTorch's names lack.
    torch_names: Vec<Option<String>>,
    first_paths: FxHashMap<ParamId, String>,
    survey: Survey,
    /// The device of the first trained parameter, and of the first frozen one.
    device: Option<CubeDevice>,
    frozen_device: Option<Result<CubeDevice>>,
    error: Option<Error>,
}

impl Surveyor {
    fn note<const D: usize>(&mut self, param: &Param<Tensor<D>>) -> Result {
        let (tensor, survey) = (param.val(), &mut self.survey);
        let is_trained = tensor.is_require_grad();
        let (parameter, weights) = match self.trail.parameter(param.id, tensor) {
            Err(error) if !is_trained => {
                self.frozen_device.get_or_insert(Err(error));
                return Ok(());
            }
            found => found?,
        };
        if !is_trained {
            self.frozen_device.get_or_insert(Ok(weights.device()));
        } else if *self.device.get_or_insert(weights.device()) != weights.device() {
            return Err(Error::Device(parameter.path));
        }
        let first_path = self.first_paths.entry(param.id).or_insert_with(|| {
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
    pub fn of(model: &impl Module) -> Result<(Self, CubeDevice)> {
        let mut surveyor = Surveyor::default();
        model.visit(&mut surveyor);
        let Surveyor { survey, device, frozen_device, error, .. } = surveyor;
        error.map_or(Ok(()), Err)?;
        Ok((survey, device.map(Ok).or(frozen_device).ok_or(Error::NoParameters)??))
    }

    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.trained.iter().chain(&self.frozen)
    }
}

/// A float tensor in a model: a parameter, or a running statistic.
pub(crate) struct Float {
    pub id: ParamId,
    pub is_trained: bool,
    pub tensor: Primitive,
}

/// Each place in `model` that has a float tensor of a type and a backend that cubestep takes.
pub(crate) fn floats(model: &impl Module) -> Vec<Float> {
    struct Floats(Vec<Float>);
    impl ModuleVisitor for Floats {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            let (id, is_trained) = (param.id, param.is_require_grad());
            self.0.extend(primitive(param.val(), "").map(|(tensor, _)| Float {
                id,
                is_trained,
                tensor,
            }));
        }
    }
    let mut floats = Floats(Vec::new());
    model.visit(&mut floats);
    floats.0
}
