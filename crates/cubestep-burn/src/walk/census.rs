//! Lists a module's parameters.

use std::collections::{BTreeMap, BTreeSet};

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::{Flag, Module, ModuleVisitor, Param, ParamId};
use burn::tensor::{Bool, Device, Int, Tensor};
use burn_cubecl::{Cube, CubeDevice};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{Parameter, Trail, primitive};
use crate::error::{Error, Result};
use crate::tensors::{Bridge, Primitive, primitive_of};

/// A model's float parameters. A tied parameter is listed once, with its first path.
#[derive(Default)]
pub(crate) struct Census {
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

/// How a checkpoint's tensors differ from PyTorch's. The converter reads it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct TorchLayout {
    /// The tensors whose two axes are swapped, relative to PyTorch.
    pub transposed: BTreeSet<String>,
    /// PyTorch's name for each tensor, where it is known.
    pub torch_names: BTreeMap<String, String>,
}

/// One device, as Burn's tensors have it and as its backend does.
pub(crate) type Devices = (Device, CubeDevice);

#[derive(Default)]
struct CensusTaker {
    trail: Trail,
    /// `None` for the variant of an enum, which PyTorch's names lack.
    torch_names: Vec<Option<String>>,
    first_paths: FxHashMap<(ParamId, bool), String>,
    census: Census,
    /// The last parameter that was not a LoRA adapter. Adapters follow the weight that they adapt.
    last_weight: Option<ParamId>,
    /// The device of the first trained parameter, and of the first frozen one.
    device: Option<Devices>,
    frozen_device: Option<Result<Devices>>,
    error: Option<Error>,
}

impl CensusTaker {
    fn note<const D: usize>(&mut self, param: &Param<Tensor<D>>) -> Result {
        let tensor = param.val();
        let census = &mut self.census;
        let is_trained = tensor.is_require_grad();
        let device = tensor.device().without_autodiff();
        let adapted_id = self.last_weight.replace(param.id);
        let (mut parameter, weights) = match self.trail.parameter(param.id, tensor) {
            Err(error) if !is_trained => {
                self.frozen_device.get_or_insert(Err(error));
                return Ok(());
            }
            found => found?,
        };
        if parameter.adapted_weight().is_some() {
            parameter.adapted_id = adapted_id;
            self.last_weight = adapted_id;
        }
        let own = (device, weights.device());
        if !is_trained {
            self.frozen_device.get_or_insert(Ok(own));
        } else if self.device.get_or_insert(own).1 != weights.device() {
            return Err(Error::Device(parameter.path));
        }
        let first_path = self.first_paths.entry((param.id, is_trained)).or_insert_with(|| {
            if is_trained { &mut census.trained } else { &mut census.frozen }
                .push(parameter.clone());
            parameter.path.clone()
        });
        let names: Vec<_> = self.torch_names.iter().flatten().map(String::as_str).collect();
        census.places.push(Place {
            parameter,
            first_path: first_path.clone(),
            torch_name: as_in_peft(names.join(".")),
        });
        Ok(())
    }
}

/// Gives the LoRA adapter of a `Linear` the name that it has in PEFT's files. Other names stay.
fn as_in_peft(name: String) -> String {
    for (burns, pefts) in [("weight.lora.a", "lora_A.weight"), ("weight.lora.b", "lora_B.weight")] {
        if let Some(layer) = name.strip_suffix(burns) {
            return format!("{layer}{pefts}");
        }
    }
    name
}

impl ModuleVisitor for CensusTaker {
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

impl Census {
    /// The census of `model`, and the one device of its trained parameters.
    pub fn of(model: &impl Module) -> Result<(Self, Devices)> {
        let mut taker = CensusTaker::default();
        model.visit(&mut taker);
        let CensusTaker { census, device, frozen_device, error, .. } = taker;
        error.map_or(Ok(()), Err)?;
        let devices = device.map(Ok).or(frozen_device).ok_or(Error::NoParameters)??;
        census.check_bf16(&devices.1)?;
        Ok((census, devices))
    }

    /// Under WGSL, Burn's own kernels for bf16 do not compile, and leave garbage with no error.
    fn check_bf16(&self, device: &CubeDevice) -> Result {
        let Some(first) = self.parameters().find(|own| own.dtype == cubestep::DType::Bf16) else {
            return Ok(());
        };
        match cubestep::Device::from_client(device.client())?.backend() {
            Some(cubestep::Backend::Wgpu) => Err(Error::NoBf16(first.path.clone())),
            _ => Ok(()),
        }
    }

    /// The frozen parameters come first. So in a map by id, a trained one replaces its frozen clone.
    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.frozen.iter().chain(&self.trained)
    }

    /// The layout of a checkpoint with these tensors, each given by its name and its parameter.
    pub fn torch_layout<'a>(
        &self,
        tensors: impl Iterator<Item = (&'a str, &'a Parameter)>,
    ) -> TorchLayout {
        let by_path: FxHashMap<_, _> =
            self.places.iter().map(|place| (&*place.parameter.path, &place.torch_name)).collect();
        let mut layout = TorchLayout::default();
        for (name, parameter) in tensors {
            if parameter.is_linear_weight() {
                layout.transposed.insert(name.into());
            }
            if let Some(&torch_name) = by_path.get(name) {
                layout.torch_names.insert(name.into(), torch_name.clone());
            }
        }
        layout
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
