//! The sharded optimizer on two ranks: its first model, its checkpoints, and the steps it refuses.

use std::path::Path;

use anyhow::{Context, Result};
use burn::module::Param;
use burn::nn::{BatchNorm, BatchNormConfig, LinearConfig};
use burn::prelude::*;
use cubestep_burn::cubestep_mpi::mpi::{self, topology::SimpleCommunicator, traits::*};
use cubestep_burn::{
    AdamW, Config, LoadOptions, LossScale, Options, Selector, Sgd, ShardedOptimizer,
};
use cubestep_tests::compare::{equal, same_bits};
use cubestep_tests::ranks::mpirun;

use super::{
    Case, all_close, fails, in_f32, list, parameters, random, resume_arguments, stderr_of, values,
};

pub const CASES: &[Case] = list![two_ranks_share_save_and_load_the_whole_model];

fn two_ranks_share_save_and_load_the_whole_model(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    stderr_of(&mut mpirun(2, &resume_arguments(device, "ranks", folder.path()))?).map(drop)
}

pub fn run_as_rank(device: &Device, folder: &Path) -> Result<()> {
    let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Funneled)
        .context("MPI has been started already")?;
    let rank = Rank { world: universe.world(), device, folder };
    let parts = [
        Rank::init_gives_every_rank_the_whole_model,
        Rank::steps_match_those_of_one_optimizer_with_all_the_data,
        Rank::a_checkpoint_has_the_running_statistics,
        Rank::a_checkpoint_is_refused_for_other_frozen_weights,
        Rank::a_loss_that_missed_the_scale_is_refused,
        Rank::a_drop_while_swapped_puts_the_weights_back,
        Rank::a_parameter_thaws_and_micro_batches_add_up,
    ];
    if let Err(error) = parts.into_iter().try_for_each(|part| part(&rank)) {
        // The other rank may be waiting for this one.
        eprintln!("error: {error:?}");
        rank.world.abort(1);
    }
    Ok(())
}

#[derive(Module, Debug)]
struct Model {
    weight: Param<Tensor<1>>,
    frozen: Param<Tensor<1>>,
    counts: Param<Tensor<1, Int>>,
    norm: Option<BatchNorm>,
}

impl Model {
    /// A model with no norm, and `value` in each tensor.
    fn new(value: f32, device: &Device) -> Self {
        Self {
            weight: Param::from_data([value], device),
            frozen: Param::from_data([value], device).set_require_grad(false),
            counts: Param::initialized(
                Default::default(),
                Tensor::from_data([value as i32], device),
            ),
            norm: None,
        }
    }

    fn with_norm(self, mean: f32, device: &Device) -> Self {
        let model = Self { norm: Some(BatchNormConfig::new(1).init(device)), ..self };
        model.set_mean(mean);
        model
    }

    /// Leaves a new running mean pending, as a forward pass does.
    fn set_mean(&self, mean: f32) {
        if let Some(norm) = &self.norm {
            norm.running_mean.update(Tensor::from_data([mean], &self.weight.device()));
        }
    }

    /// The weight, the frozen weight, and the norm's gamma, beta, mean and variance.
    fn floats(&self) -> Vec<f32> {
        parameters(&self.valid()).concat()
    }
}

struct Rank<'a> {
    world: SimpleCommunicator,
    device: &'a Device,
    folder: &'a Path,
}

impl Rank<'_> {
    fn init(&self, config: Config, model: &mut Model) -> Result<ShardedOptimizer> {
        Ok(config.init_sharded(model, &self.world, |sharding| sharding)?)
    }

    fn sgd(&self, model: &mut Model) -> Result<ShardedOptimizer> {
        self.init(Config::new(Sgd::new()), model)
    }

    /// Adds 1 to the weight.
    fn step(optim: &mut ShardedOptimizer, model: &mut Model) -> Result<()> {
        let grads = model.weight.val().neg().backward();
        optim.step(1.0, model, grads)?;
        Ok(())
    }

    fn init_gives_every_rank_the_whole_model(&self) -> Result<()> {
        let own = 3.0 + self.world.rank() as f32;
        let mut model = Model::new(own, self.device).with_norm(own, self.device);
        self.sgd(&mut model)?;
        equal("the floats", model.floats(), vec![3.0, 3.0, 1.0, 0.0, 3.0, 1.0])?;
        equal("the integers", model.counts.val().to_data().iter::<i64>().collect(), vec![3])?;
        equal("whether the frozen weight trains", model.frozen.is_require_grad(), false)?;

        let mut model = Model::new(0.0, self.device);
        if self.world.rank() == 1 {
            model.frozen = Param::from_data([0.0f32; 2], self.device).set_require_grad(false);
        }
        let outcome = Config::new(Sgd::new()).init_sharded(&mut model, &self.world, |own| own);
        fails(outcome, "rank 1 disagrees with rank 0: it has \"frozen\"")
    }

    fn steps_match_those_of_one_optimizer_with_all_the_data(&self) -> Result<()> {
        let own = self.world.rank() as usize;
        let inputs = random(1, [16, 64], self.device);
        let own_inputs = inputs.clone().narrow(0, 8 * own, 8);
        let grads = |model: &_, inputs: &Tensor<2>| {
            in_f32::linear(model, inputs.clone()).powi_scalar(2).mean().backward()
        };
        let rule = AdamW::new().eps(1e-4);
        let config = Config::new(rule).options(Options::new().max_grad_norm(0.1)).group_by(
            "biases",
            rule.weight_decay(0.0),
            Selector::RankBelow(2),
        );
        let new_model = || LinearConfig::new(64, 80).init(self.device);
        let mut model = new_model();
        let mut sharded = config.clone().init_sharded(&mut model, &self.world, |own| own)?;
        // Its first step in place gives this clone weights of its own.
        let mut whole = model.clone();
        let mut plain = config.init(&whole)?;
        for _ in 0..3 {
            let of_all = grads(&whole, &inputs);
            plain.step_in_place(0.02, &mut whole, of_all)?;
            let of_rank = grads(&model, &own_inputs);
            sharded.step(0.02, &mut model, of_rank)?;
        }
        all_close(&model, &whole, 1e-4)?;

        // The last rank's mistake is an error on all.
        let mut given = if own == 1 { new_model() } else { model.clone() };
        let of_rank = grads(&given, &own_inputs);
        fails(sharded.step(0.02, &mut given, of_rank), "is new or has been replaced")?;
        let weights = parameters(&model).concat();
        let mut of_first = weights.clone();
        self.world.process_at_rank(0).broadcast_into(&mut of_first[..]);
        same_bits("the weights", &weights, &of_first)
    }

    fn a_checkpoint_has_the_running_statistics(&self) -> Result<()> {
        let folder = self.folder.join("statistics");
        let new = || Model::new(3.0, self.device).with_norm(0.0, self.device);
        let mut model = new();
        let mut optim = self.sgd(&mut model)?;
        Self::step(&mut optim, &mut model)?;
        model.set_mean(5.0 + self.world.rank() as f32);
        fails(optim.inner()?.save(&folder, &Default::default()), "call `optim.save(&model")?;
        optim.save(&model, &folder, &Default::default())?;

        let mut model = new();
        let mut optim = self.sgd(&mut model)?;
        model.set_mean(9.0);
        fails(optim.inner()?.load(&folder), "`optim.load(&mut model")?;
        equal("the metadata", optim.load(&mut model, &folder)?.len(), 0)?;
        equal("the floats", model.floats(), vec![4.0, 3.0, 1.0, 0.0, 5.0, 1.0])?;

        // Release 0.1.1 saved as the optimizer of `cubestep-mpi` does.
        cubestep_burn::cubestep_mpi::Optimizer::save(optim.inner()?, &folder, &Default::default())?;
        Self::step(&mut optim, &mut model)?;
        let loaded = optim.inner()?.restore(&folder, &LoadOptions::new())?;
        equal(
            "what is missing",
            loaded.missing.join(" "),
            "norm.running_mean norm.running_var".into(),
        )?;
        equal("the floats", model.floats(), vec![4.0, 3.0, 1.0, 0.0, 5.0, 1.0])
    }

    fn a_checkpoint_is_refused_for_other_frozen_weights(&self) -> Result<()> {
        let folder = self.folder.join("frozen");
        let mut model = Model::new(3.0, self.device);
        let mut optim = self.sgd(&mut model)?;
        Self::step(&mut optim, &mut model)?;
        optim.inner()?.save(&folder, &Default::default())?;
        if self.world.rank() == 1 {
            model.frozen = model.frozen.map(|frozen| frozen + 1.0);
        }
        Self::step(&mut optim, &mut model)?;
        fails(optim.inner()?.save(&folder, &Default::default()), "replaced frozen parameters")?;

        let mut same = Model::new(3.0, self.device);
        self.sgd(&mut same)?.inner()?.load(&folder)?;
        equal("the floats", same.floats(), vec![4.0, 3.0])?;

        let mut other = Model::new(3.5, self.device);
        let mut optim = self.sgd(&mut other)?;
        fails(optim.inner()?.load(&folder), "the frozen \"frozen\" has other values")?;
        fails(optim.load(&mut other, &folder), "the frozen \"frozen\" has other values")?;
        fails(optim.load(&mut same, &folder), "is new or has been replaced")?;
        optim.restore(&mut other, &folder, &LoadOptions::new().keep_weights())?;
        equal("the floats", other.floats(), vec![3.5, 3.5])
    }

    fn a_loss_that_missed_the_scale_is_refused(&self) -> Result<()> {
        let mut model = Model::new(0.0, self.device);
        let config = Config::new(Sgd::new()).options(Options::new().loss_scale(LossScale::Dynamic));
        let mut optim = self.init(config, &mut model)?;
        let grads = optim.scaler().scale(model.weight.val().neg()).backward();
        optim.step(1.0, &mut model, grads)?;
        let scale = if self.world.rank() == 0 { optim.loss_scale()? } else { 1.0 };
        let grads = (model.weight.val() * -scale).backward();
        fails(optim.step(1.0, &mut model, grads), "not multiplied by this optimizer's loss scale")?;
        let grads = (model.weight.val() * -optim.loss_scale()?).backward();
        optim.step(1.0, &mut model, grads)?;
        equal("the weight", values(&model.weight.val()), vec![2.0])
    }

    fn a_parameter_thaws_and_micro_batches_add_up(&self) -> Result<()> {
        let mut model = Model::new(0.0, self.device);
        let config = Config::new(Sgd::new()).scale_lr("frozen", 4.0);
        let mut optim = config.init_sharded(&mut model, &self.world, |config| config)?;
        model.frozen = model.frozen.set_require_grad(true);
        let grads = |model: &Model| (model.weight.val() + model.frozen.val()).neg().backward();
        let early = grads(&model);
        fails(optim.step(1.0, &mut model, early), "call `add`")?;

        optim.add(&mut model)?;
        optim.accumulate(&model, grads(&model))?;
        optim.accumulate(&model, model.weight.val().neg().backward())?;
        optim.step_accumulated(0.5)?;
        let weights = [values(&model.weight.val()), values(&model.frozen.val())];
        equal("the weights", weights.concat(), vec![1.0, 2.0])
    }

    fn a_drop_while_swapped_puts_the_weights_back(&self) -> Result<()> {
        let mut model = Model::new(0.0, self.device);
        let mut optim = self.init(Config::new(Sgd::new()).average("default", 0.5), &mut model)?;
        Self::step(&mut optim, &mut model)?;
        Self::step(&mut optim, &mut model)?;
        optim.inner()?.swap_in_average()?;
        equal("the average", values(&model.weight.val()), vec![1.5])?;
        drop(optim);
        equal("the weight", values(&model.weight.val()), vec![2.0])
    }
}
