//! The shared table's trainer on a sharded optimizer. Every rank gives the same gradients.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use cubestep::{Buffer, LoadOptions, Overview, Recipe, Sgd};
use cubestep_mpi::{Config, Optimizer, Tensor};
use cubestep_tests::compare::{close, equal, refused};
use cubestep_tests::suite::list;
use cubestep_tests::table::{Framework, Grads, MODEL, Model, Trainer};

use crate::Rank;
use crate::suite::Job;

pub const JOBS: &[Job] = list![
    a_swap_loses_no_weights_to_a_drop_or_a_load,
    a_tensor_that_is_added_is_cut_and_broadcast,
];

pub struct Sharded<'a> {
    pub rank: &'a Rank,
    pub folder: &'a Path,
}

struct ShardedTrainer {
    optimizer: Optimizer,
    weights: BTreeMap<&'static str, Buffer>,
}

/// The tensors for whose name `is_wanted` is true.
fn tensors(weights: &BTreeMap<&str, Buffer>, is_wanted: impl Fn(&str) -> bool) -> Vec<Tensor> {
    let wanted = MODEL.iter().filter(|(name, _)| is_wanted(name));
    wanted.map(|(name, shape)| Tensor::new(name, &weights[name]).shape(shape)).collect()
}

fn init(rank: &Rank, recipe: Recipe, tensors: Vec<Tensor>) -> Result<Optimizer> {
    Ok(Config::from(recipe).transport(rank.transport).init(&rank.world, &rank.device, tensors)?)
}

impl Framework for Sharded<'_> {
    fn start(&self, recipe: Recipe, model: Model) -> Result<Box<dyn Trainer + '_>> {
        let mut weights = BTreeMap::new();
        for (name, _) in MODEL {
            weights.insert(name, Buffer::from_slice(&self.rank.device, &model.weights[name])?);
        }
        let optimizer = init(self.rank, recipe, tensors(&weights, |name| model.trains(name)))?;
        Ok(Box::new(ShardedTrainer { optimizer, weights }))
    }

    fn checkpoint_path(&self) -> PathBuf {
        self.folder.join("state")
    }
}

impl ShardedTrainer {
    fn names(&self) -> impl Iterator<Item = &str> {
        self.optimizer.local().parts().iter().map(|part| part.name())
    }

    fn scaled(&mut self, grads: Grads) -> Result<Vec<Option<Buffer>>> {
        let scale = self.loss_scale()?;
        let buffers = self.names().map(|name| {
            let weights = &self.weights[name];
            let filled = |grad| Buffer::filled(weights.device(), weights.len(), grad * scale);
            Ok(grads(name).map(filled).transpose()?)
        });
        buffers.collect()
    }
}

impl Trainer for ShardedTrainer {
    fn set_learning_rate(&mut self, lr: f64) -> Result<()> {
        Ok(self.optimizer.set_learning_rate(lr)?)
    }

    fn step(&mut self, grads: Grads) -> Result<()> {
        let grads = self.scaled(grads)?;
        Ok(self.optimizer.step(&grads).map(drop)?)
    }

    fn accumulate(&mut self, grads: Grads) -> Result<()> {
        let grads = self.scaled(grads)?;
        Ok(self.optimizer.accumulate(&grads)?)
    }

    fn step_accumulated(&mut self) -> Result<()> {
        Ok(self.optimizer.step_accumulated().map(drop)?)
    }

    fn unfreeze_head(&mut self) -> Result<()> {
        Ok(self.optimizer.add(tensors(&self.weights, |name| name.starts_with("head.")))?)
    }

    fn fill_head_bias(&mut self, value: f32) -> Result<()> {
        Ok(self.weights["head.bias"].fill(value)?)
    }

    fn overview(&self) -> Overview {
        self.optimizer.overview()
    }

    fn loss_scale(&mut self) -> Result<f32> {
        Ok(self.optimizer.local().loss_scale().read()?[0])
    }

    fn weights(&mut self) -> Result<BTreeMap<String, Vec<f32>>> {
        self.weights.iter().map(|(&name, weights)| Ok((name.into(), weights.read()?))).collect()
    }

    fn averaged(&mut self) -> Result<BTreeMap<String, Vec<f32>>> {
        let averages = self.optimizer.averaged()?;
        self.names().zip(averages).map(|(name, own)| Ok((name.into(), own.read()?))).collect()
    }

    fn save(&mut self, path: &Path) -> Result<()> {
        Ok(self.optimizer.save(path, &BTreeMap::new())?)
    }

    fn restore(&mut self, path: &Path, options: &LoadOptions) -> Result<()> {
        Ok(self.optimizer.restore(path, options).map(drop)?)
    }
}

/// Long enough for each of three ranks to hold a piece.
const LEN: usize = 13_000;

fn a_swap_loses_no_weights_to_a_drop_or_a_load(rank: &Rank, _: &Path) -> Result<()> {
    let [first, second] = [Buffer::zeros(&rank.device, LEN)?, Buffer::zeros(&rank.device, LEN)?];
    let recipe = Recipe::new(Sgd::new().lr(1.0)).average_all(0.75);
    let mut optimizer =
        init(rank, recipe, vec![Tensor::new("a", &first), Tensor::new("b", &second)])?;
    let grad = Buffer::filled(&rank.device, LEN, -1.0f32)?;
    (0..2).try_for_each(|_| optimizer.step([&grad, &grad]).map(drop))?;

    optimizer.swap_in_average()?;
    equal("the average", second.read::<f32>()?, vec![1.25; LEN])?;
    refused(optimizer.step([&grad, &grad]), "swapped in")?;
    first.fill(7.0f32)?;
    drop(optimizer);
    equal("the tensor that was loaded", first.read::<f32>()?, vec![7.0; LEN])?;
    equal("the other tensor", second.read::<f32>()?, vec![2.0; LEN])
}

fn a_tensor_that_is_added_is_cut_and_broadcast(rank: &Rank, _: &Path) -> Result<()> {
    let first = Buffer::zeros(&rank.device, LEN)?;
    let recipe = Recipe::new(Sgd::new().lr(1.0).momentum(0.5));
    let mut optimizer = init(rank, recipe, vec![Tensor::new("first", &first)])?;
    let grad = Buffer::filled(&rank.device, LEN, -1.0f32)?;
    optimizer.step([&grad])?;

    let later = Buffer::filled(&rank.device, LEN, 10.0 + rank.own as f32)?;
    refused(optimizer.add([Tensor::new("first", &later)]), "twice")?;
    refused(optimizer.add([Tensor::new("later", &later).group("none")]), "\"none\" is missing")?;
    optimizer.add([Tensor::new("later", &later)])?;
    // The ranks' sums differ, and their mean is -2.
    let offset = rank.own as f32 - (rank.count - 1) as f32 / 2.0;
    optimizer.accumulate([None, Some(&Buffer::filled(&rank.device, LEN, 3.0 * offset - 1.0)?)])?;
    optimizer.step([&grad, &grad])?;
    equal("the first tensor", first.read::<f32>()?, vec![2.5; LEN])?;
    close("the later tensor", &later.read::<f32>()?, &vec![12.0; LEN], 1e-6)
}
