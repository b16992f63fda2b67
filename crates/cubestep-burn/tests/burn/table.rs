//! The shared table's trainer in Burn, and what only Burn has of a recipe.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use burn::module::{ModuleVisitor, Param};
use burn::nn::{Embedding, Linear};
use burn::optim::GradientsParams;
use burn::prelude::*;
use cubestep_burn::{LoadOptions, Optimizer, OptimizerConfig, Overview, Recipe, Selector, Sgd};
use cubestep_tests::compare::{equal, refused};
use cubestep_tests::table::{Framework, Grads, Model, Trainer};

use super::{Case, fails, list, values};

pub const CASES: &[Case] = list![
    a_groups_rate_needs_a_default_rate_to_compare_with,
    a_step_in_place_takes_the_micro_batches,
    a_step_in_place_moves_the_average_of_an_idle_parameter,
    an_idle_average_does_not_follow_a_frozen_clone,
    new_settings_cannot_bring_another_rate,
    a_failed_steps_sums_reach_no_later_step,
];

/// Each tensor's numbers, in PyTorch's layout.
type Tensors = BTreeMap<String, Vec<f32>>;

/// The table's model.
#[derive(Module, Debug)]
pub struct Network {
    pub embed: Embedding,
    pub layers: Vec<Linear>,
    pub head: Linear,
}

impl Network {
    pub fn new(weights: &Tensors, device: &Device) -> Self {
        let linear = |name: &str, inputs: usize, outputs: usize| {
            let matrix = &weights[&format!("{name}.weight")];
            let matrix = TensorData::new(transposed(matrix, outputs), [inputs, outputs]);
            let bias = TensorData::new(weights[&format!("{name}.bias")].clone(), [outputs]);
            Linear {
                weight: Param::from_data(matrix, device),
                bias: Some(Param::from_data(bias, device)),
            }
        };
        let rows = TensorData::new(weights["embed.weight"].clone(), [10, 8]);
        Self {
            embed: Embedding { weight: Param::from_data(rows, device) },
            layers: vec![linear("layers.0", 8, 16), linear("layers.1", 16, 12)],
            head: linear("head", 12, 3),
        }
    }

    fn linears(&self) -> [(&str, &Linear); 3] {
        [("layers.0", &self.layers[0]), ("layers.1", &self.layers[1]), ("head", &self.head)]
    }

    pub fn weights(&self) -> Tensors {
        let mut all = Tensors::from([("embed.weight".into(), values(&self.embed.weight.val()))]);
        for (name, Linear { weight, bias }) in self.linears() {
            all.insert(
                format!("{name}.weight"),
                transposed(&values(&weight.val()), weight.dims()[0]),
            );
            all.extend(bias.iter().map(|bias| (format!("{name}.bias"), values(&bias.val()))));
        }
        all
    }

    fn with_head_bias(mut self, value: f32) -> Self {
        let filled = |old: Tensor<1>| Tensor::from_data([value; 3], &old.device()).require_grad();
        self.head.bias = self.head.bias.map(|bias| bias.map(filled));
        self
    }

    fn with_head_trained(mut self, is_trained: bool) -> Self {
        self.head = Linear {
            weight: self.head.weight.set_require_grad(is_trained),
            bias: self.head.bias.map(|bias| bias.set_require_grad(is_trained)),
        };
        self
    }
}

/// The transpose of a matrix with `rows` rows.
fn transposed(matrix: &[f32], rows: usize) -> Vec<f32> {
    let columns = matrix.len() / rows;
    (0..matrix.len()).map(|index| matrix[index % rows * columns + index / rows]).collect()
}

pub struct Burn {
    device: Device,
    folder: tempfile::TempDir,
}

impl Burn {
    pub fn new(device: Device) -> Result<Self> {
        Ok(Self { device, folder: tempfile::tempdir()? })
    }
}

struct BurnTrainer {
    optim: Optimizer,
    network: Network,
    lr: f64,
}

impl Framework for Burn {
    fn start(&self, recipe: Recipe, model: Model) -> Result<Box<dyn Trainer + '_>> {
        let network = Network::new(&model.weights, &self.device);
        let network = network.with_head_trained(!model.is_head_frozen);
        let optim = OptimizerConfig::from(recipe).init(&network)?;
        Ok(Box::new(BurnTrainer { lr: optim.inner().learning_rate(), optim, network }))
    }

    fn checkpoint_path(&self) -> PathBuf {
        self.folder.path().join("state")
    }
}

/// Makes gradients by hand, so that no reduction has to be tuned.
struct Filler<'a> {
    grads: Grads<'a>,
    scale: f32,
    path: Vec<String>,
    filled: GradientsParams,
}

impl ModuleVisitor for Filler<'_> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let Some(grad) = (self.grads)(&self.path.join(".")) {
            let data = TensorData::full(param.dims(), grad * self.scale);
            let device = param.val().device().without_autodiff();
            self.filled.register(param.id, Tensor::<D>::from_data(data, &device));
        }
    }
}

impl BurnTrainer {
    fn scaled(&self, grads: Grads) -> GradientsParams {
        let scale = values(&self.optim.loss_scale())[0];
        let mut filler = Filler { grads, scale, path: Vec::new(), filled: GradientsParams::new() };
        self.network.visit(&mut filler);
        filler.filled
    }
}

impl Trainer for BurnTrainer {
    fn set_learning_rate(&mut self, lr: f64) -> Result<()> {
        self.lr = lr;
        Ok(())
    }

    fn step(&mut self, grads: Grads) -> Result<()> {
        let grads = self.scaled(grads);
        let outcome;
        (self.network, outcome) = self.optim.try_step(self.lr, self.network.clone(), grads);
        Ok(outcome?)
    }

    fn accumulate(&mut self, grads: Grads) -> Result<()> {
        let grads = self.scaled(grads);
        Ok(self.optim.accumulate(&self.network, grads)?)
    }

    fn step_accumulated(&mut self) -> Result<()> {
        self.network = self.optim.step_accumulated(self.lr, self.network.clone());
        Ok(self.optim.report().map(drop)?)
    }

    fn unfreeze_head(&mut self) -> Result<()> {
        self.network = self.network.clone().with_head_trained(true);
        Ok(self.optim.add(&self.network)?)
    }

    fn fill_head_bias(&mut self, value: f32) -> Result<()> {
        self.network = self.network.clone().with_head_bias(value);
        Ok(())
    }

    fn overview(&self) -> Overview {
        self.optim.overview()
    }

    fn loss_scale(&mut self) -> Result<f32> {
        Ok(self.optim.report()?.loss_scale)
    }

    fn weights(&mut self) -> Result<Tensors> {
        Ok(self.network.weights())
    }

    fn averaged(&mut self) -> Result<Tensors> {
        Ok(self.optim.averaged(&self.network)?.weights())
    }

    fn save(&mut self, path: &Path) -> Result<()> {
        Ok(self.optim.save(path)?)
    }

    fn restore(&mut self, path: &Path, options: &LoadOptions) -> Result<()> {
        Ok(self.optim.restore(path, options).map(drop)?)
    }
}

fn zeros(device: &Device) -> Network {
    Network::new(&Model::filled(0.0).weights, device)
}

fn a_groups_rate_needs_a_default_rate_to_compare_with(device: &Device) -> Result<()> {
    let config = OptimizerConfig::new(Sgd::new()).group_by("head", Sgd::new().lr(0.1), "head.*");
    fails(config.init(&zeros(device)), "call `lr_factor(\"head\", factor)`")
}

fn a_step_in_place_takes_the_micro_batches(device: &Device) -> Result<()> {
    let mut network = zeros(device);
    let mut optim = OptimizerConfig::new(Sgd::new()).init(&network)?;
    for _ in 0..2 {
        let first = network.embed.weight.val().neg().backward();
        optim.accumulate(&network, GradientsParams::from_grads(first, &network))?;
        let last = network.head.weight.val().neg().backward();
        optim.step_in_place(0.5, &mut network, last)?;
    }
    let weights = network.weights();
    let firsts = ["embed.weight", "head.weight", "head.bias"].map(|name| weights[name][0]);
    equal("the weights", firsts, [1.0, 1.0, 0.0])
}

fn a_step_in_place_moves_the_average_of_an_idle_parameter(device: &Device) -> Result<()> {
    let mut network = zeros(device);
    let mut optim = OptimizerConfig::new(Sgd::new()).average_all(0.75).init(&network)?;
    for bias in [8.0, 16.0] {
        network = network.with_head_bias(bias);
        let grads = network.embed.weight.val().neg().backward();
        optim.step_in_place(0.5, &mut network, grads)?;
    }
    let averaged = optim.averaged(&network.with_head_bias(1000.0))?;
    equal("the average", averaged.weights()["head.bias"][0], 10.0)
}

fn an_idle_average_does_not_follow_a_frozen_clone(device: &Device) -> Result<()> {
    let mut network = zeros(device).with_head_bias(8.0);
    let mut optim = OptimizerConfig::new(Sgd::new()).average_all(0.75).init(&network)?;
    let gradients = |network: &Network| {
        GradientsParams::from_grads(network.embed.weight.val().neg().backward(), network)
    };
    network = optim.step(0.5, network.clone(), gradients(&network));

    let target = network.clone().with_head_bias(1000.0).no_grad();
    let online = network.with_head_bias(16.0).with_head_trained(false);
    let grads = gradients(&online);
    let (_, online) = optim.step(0.5, (target, online), grads);
    equal("the average", optim.averaged(&online)?.weights()["head.bias"][0], 10.0)
}

fn new_settings_cannot_bring_another_rate(device: &Device) -> Result<()> {
    let config = OptimizerConfig::new(Sgd::new().lr(0.5)).no_decay(Selector::RankBelow(2));
    let mut optim = config.init(&zeros(device))?;
    fails(optim.set_group("default", Sgd::new().lr(2.0)), "have another `lr`")?;
    optim.set_group("default", Sgd::new().lr(0.5).weight_decay(0.25))?;
    let decays = optim.overview().tensors.into_iter().map(|tensor| tensor.weight_decay);
    equal("the first decays", decays.take(3).collect(), vec![Some(0.25), Some(0.25), Some(0.0)])
}

fn a_failed_steps_sums_reach_no_later_step(device: &Device) -> Result<()> {
    let framework = Burn::new(device.clone())?;
    let mut trainer = framework.start(Recipe::new(Sgd::new()), Model::filled(0.0))?;
    for accumulates in [false, true] {
        trainer.accumulate(&|_| Some(-100.0))?;
        trainer.set_learning_rate(f64::NAN)?;
        refused(trainer.step_accumulated(), "lr is NaN")?;
        trainer.set_learning_rate(1.0)?;
        if accumulates {
            trainer.accumulate(&|_| Some(-1.0))?;
        }
        trainer.step(&|_| Some(-1.0))?;
    }
    equal("the weight", trainer.weights()?["head.bias"][0], 3.0)
}
