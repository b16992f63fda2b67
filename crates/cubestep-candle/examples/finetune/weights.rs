//! A model's tensors under Hugging Face's names, and LoRA's adapters under PEFT's.

use std::collections::HashMap;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::VarMap;

use crate::args::Settings;
use crate::frozen;

/// The linear layers that get an adapter, which are all but the output layer.
pub const ADAPTED: [&str; 7] =
    ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"];

/// The names of the two matrices of a layer's adapter, in the order in which they are applied.
fn adapter_names(layer: &str) -> [String; 2] {
    ["A", "B"].map(|matrix| format!("base_model.model.{layer}.lora_{matrix}.weight"))
}

pub struct Weights {
    /// The frozen tensors and the trained ones. The latter share their memory with `trained`.
    tensors: HashMap<String, Tensor>,
    pub trained: VarMap,
    /// The type in which the model computes.
    dtype: DType,
}

impl Weights {
    /// Moves the `pretrained` tensors to the device. Either trains them all, or adds adapters.
    pub fn new(
        pretrained: HashMap<String, Tensor>,
        settings: &Settings,
        device: &Device,
    ) -> Result<Self> {
        let trained_dtype = settings.weights.into();
        // On the CPU, candle has no product in bf16. Trained weights are then widened for each use.
        let dtype = if device.is_cpu() { DType::F32 } else { trained_dtype };
        let mut weights = Self { tensors: HashMap::new(), trained: VarMap::new(), dtype };
        for (name, tensor) in pretrained {
            let tensor = tensor.to_device(device)?;
            if settings.full {
                weights.train(name, &tensor.to_dtype(trained_dtype)?)?;
                continue;
            }
            let layer = name.strip_suffix(".weight").unwrap_or_default();
            if ADAPTED.iter().any(|kind| layer.ends_with(kind)) {
                weights.add_adapter(layer, &tensor, settings)?;
            }
            weights.tensors.insert(name, tensor.to_dtype(dtype)?);
        }
        Ok(weights)
    }

    fn train(&mut self, name: String, tensor: &Tensor) -> Result<()> {
        let var = Var::from_tensor(tensor)?;
        self.tensors.insert(name.clone(), var.as_tensor().clone());
        self.trained.data().lock().expect("no other thread has the map").insert(name, var);
        Ok(())
    }

    /// The first matrix is random and the second is zero, so the model starts as it was.
    fn add_adapter(&mut self, layer: &str, matrix: &Tensor, settings: &Settings) -> Result<()> {
        let (outputs, inputs) = matrix.dims2()?;
        let [first_name, second_name] = adapter_names(layer);
        let layer_seed = u64::from(crc32fast::hash(layer.as_bytes())) << 32;
        let mut rng = fastrand::Rng::with_seed(settings.seed ^ layer_seed);
        let bound = (inputs as f32).sqrt().recip();
        let values = (0..settings.rank * inputs).map(|_| bound * (2.0 * rng.f32() - 1.0));
        let first = Tensor::from_iter(values, matrix.device())?.reshape((settings.rank, inputs))?;
        let dtype = settings.weights.into();
        self.train(first_name, &first.to_dtype(dtype)?)?;
        self.train(second_name, &Tensor::zeros((outputs, settings.rank), dtype, matrix.device())?)
    }

    pub fn trained_count(&self) -> usize {
        self.trained.all_vars().iter().map(|var| var.elem_count()).sum()
    }

    /// The same memory with nothing trained, so that a forward pass keeps no graph.
    pub fn detached(&self) -> Self {
        let tensors = self.tensors.iter().map(|(name, tensor)| (name.clone(), tensor.detach()));
        Self { tensors: tensors.collect(), trained: VarMap::new(), dtype: self.dtype }
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn get(&self, name: &str) -> Result<Tensor> {
        let tensor = self.tensors.get(name).with_context(|| format!("the model has no {name}"))?;
        Ok(tensor.to_dtype(self.dtype)?)
    }

    /// Applies a linear layer to each row of `input`, with the layer's bias and adapter if it has them.
    pub fn linear(&self, layer: &str, input: &Tensor) -> Result<Tensor> {
        let matrix = self.get(&format!("{layer}.weight"))?.t()?;
        let mut output = if matrix.track_op() {
            input.matmul(&matrix)?
        } else {
            frozen::matmul(input, &matrix)?
        };
        let bias = format!("{layer}.bias");
        if self.has(&bias) {
            output = output.broadcast_add(&self.get(&bias)?)?;
        }
        let [first, second] = adapter_names(layer);
        if self.has(&first) {
            let narrow = input.matmul(&self.get(&first)?.t()?)?;
            output = (output + narrow.matmul(&self.get(&second)?.t()?)?)?;
        }
        Ok(output)
    }
}
