//! Settings in serde, settings that change between steps, shapes, and what a rule can ask for.

use anyhow::{Result, ensure};
use cubestep::packed::{self, Column};
use cubestep::{
    AdamW, Buffer, Device, DynamicScale, ErrorKind, LossScale, MomentType, Optimizer, Options,
    Parameter, Precision, Rounding, Rule, SaveOptions, Sgd, TILE,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::model::{Model, adamw_on, norm};
use super::smallest;
use crate::compare::{equal, refused, same_bits};
use crate::oracle::clip_factor;
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    settings_go_through_json_and_refuse_unknown_keys,
    settings_that_mean_nothing_are_refused,
    a_dynamic_scale_follows_its_own_settings,
    the_clipping_norm_changes_between_replays,
    a_shape_must_fit_its_tensor,
    a_rule_chooses_its_first_state_and_keeps_tensors_whole,
];

/// The public types can move to other threads, and be shared with them.
const _: () = {
    const fn is_shared<T: Send + Sync>() {}
    const fn moves<T: Send>() {}
    is_shared::<(
        Device,
        Buffer,
        Optimizer,
        cubestep::PackedAdam,
        cubestep::Recording,
        cubestep::GradientSlab,
    )>();
    is_shared::<(
        cubestep::Gradients,
        cubestep::TensorId,
        cubestep::Groups,
        Parameter,
        cubestep::Error,
    )>();
    is_shared::<(Options, SaveOptions, cubestep::LoadOptions, cubestep::ShareSet, cubestep::Report)>(
    );
    moves::<cubestep::Checkpoint>();
};

fn through_json<T: Serialize + DeserializeOwned + Default + PartialEq + std::fmt::Debug>(
    settings: T,
) -> Result<()> {
    let json = serde_json::to_string(&settings)?;
    ensure!(serde_json::from_str::<T>(&json)? == settings, "{json} is not {settings:?}");
    ensure!(
        serde_json::from_str::<T>("{}")? == T::default(),
        "missing keys do not take their defaults"
    );
    let error =
        serde_json::from_str::<T>(r#"{"weight_decy": 1}"#).err().map(|error| error.to_string());
    ensure!(
        error.as_ref().is_some_and(|error| error.contains("unknown field `weight_decy`")),
        "the error is {error:?}"
    );
    Ok(())
}

fn settings_go_through_json_and_refuse_unknown_keys(_: &Device) -> Result<()> {
    let precision =
        Precision::new().moments(MomentType::Block8).rounding(Rounding::Stochastic).f32_below(7);
    let scale = LossScale::DynamicWith(DynamicScale::new().growth_interval(5));
    through_json(
        Options::new()
            .max_grad_norm(f64::INFINITY)
            .loss_scale(scale)
            .precision(precision)
            .seed(u64::MAX),
    )?;
    through_json(
        Options::new().max_grad_norm(0.5).loss_scale(LossScale::Fixed(8.0)).skip_nonfinite(),
    )?;
    through_json(precision)?;
    through_json(AdamW::new().amsgrad(true))?;
    through_json(Sgd::new().momentum(0.9))?;
    through_json(packed::Settings::new().huge(None).columns(0..2, Column::new().min(None)))
}

fn settings_that_mean_nothing_are_refused(device: &Device) -> Result<()> {
    let mut optimizer =
        Optimizer::new(device, Sgd::new().momentum(0.9).dampening(1.0), Options::new())?;
    for dampening in [-0.5, 1.5] {
        let rule = Sgd::new().momentum(0.9).dampening(dampening);
        let message = format!("dampening is {dampening}, but must be in [0, 1]");
        refused(Optimizer::new(device, rule, Options::new()), &message)?;
        refused(optimizer.add_group("other", rule), &message)?;
        refused(optimizer.set_group(Optimizer::DEFAULT_GROUP, rule), &message)?;
    }
    let scale = DynamicScale::new();
    for (scale, name) in [
        (scale.init_scale(2f64.powi(25)), "init_scale"),
        (scale.growth_factor(0.5), "growth_factor"),
        (scale.backoff_factor(1.0), "backoff_factor"),
        (scale.growth_interval(0), "growth_interval"),
    ] {
        refused(
            Optimizer::new(
                device,
                Sgd::new(),
                Options::new().loss_scale(LossScale::DynamicWith(scale)),
            ),
            name,
        )?;
    }
    refused(optimizer.set_max_grad_norm(f64::NAN), "max_grad_norm is NaN")?;
    refused(
        optimizer.add_group("unsaveable", Primed { limit: f64::INFINITY, ..Primed::default() }),
        "the JSON of group",
    )
}

fn a_dynamic_scale_follows_its_own_settings(device: &Device) -> Result<()> {
    let scale = DynamicScale::new()
        .init_scale(8.0)
        .growth_factor(4.0)
        .backoff_factor(0.125)
        .growth_interval(2);
    let build = || {
        adamw_on(
            device,
            Options::new().loss_scale(LossScale::DynamicWith(scale)),
            [Parameter::zeros("w", 1)],
        )
    };
    let mut optimizer = build()?;
    for (grad, want) in [
        (1.0, 8.0),
        (1.0, 32.0),
        (1.0, 32.0),
        (f32::NAN, 4.0),
        (1.0, 4.0),
        (1.0, 16.0),
        (f32::NAN, 2.0),
    ] {
        // Each step is taken by a new optimizer, so the checkpoint must carry the scale and both counts.
        let bytes = optimizer.to_bytes(&SaveOptions::new())?;
        optimizer = build()?;
        optimizer.restore(&mut cubestep::Checkpoint::from_bytes(&bytes)?, &Default::default())?;
        optimizer.step([&Buffer::from_slice(device, &[grad])?])?;
        equal("the loss scale", optimizer.report()?.loss_scale, want)?;
    }
    equal("the count of skipped steps", optimizer.skipped_steps()?, 2)
}

fn the_clipping_norm_changes_between_replays(device: &Device) -> Result<()> {
    let mut model = Model::new(device, Options::new(), &[5000])?;
    let grads = model.grads(0);
    let buffers = model.upload(&model.grads(0))?;
    let unclipped = model.optimizer.record(&buffers)?;
    model.optimizer.set_max_grad_norm(3.0)?;
    refused(model.optimizer.replay(&unclipped), "record again")?;
    let recording = model.optimizer.record(&buffers)?;
    for max_norm in [1.0, 0.01, f64::INFINITY] {
        model.optimizer.set_max_grad_norm(max_norm)?;
        model.optimizer.replay(&recording)?;
        model.expect(&grads, clip_factor(norm(&grads), max_norm));
    }
    model.check()
}

fn a_shape_must_fit_its_tensor(device: &Device) -> Result<()> {
    let mut optimizer =
        adamw_on(device, Options::new(), [Parameter::zeros("scalar", 1).shape(&[])])?;
    refused(
        optimizer.add([Parameter::zeros("w", 14).shape(&[5, 3])]),
        "\"w\" has 14 elements, its shape [5, 3] has 15",
    )?;
    refused(
        optimizer.add([Parameter::zeros("w", 0).shape(&[1 << (usize::BITS / 2); 2])]),
        "its shape",
    )?;
    optimizer.add([
        Parameter::zeros("shard", TILE).range_of(TILE, 2 * TILE).shape(&[2, TILE]),
        Parameter::zeros("flat", 2),
    ])?;
    equal(
        "the shapes",
        (optimizer.shape("shard")?, optimizer.shape("flat")?),
        (Some(&[2, TILE][..]), None),
    )
}

/// SGD whose momentum starts at 0.5.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Primed {
    lr: f64,
    limit: f64,
}

impl Rule for Primed {
    const NAME: &'static str = "primed";
    type Update = <Sgd as Rule>::Update;

    fn state(&self) -> &'static [&'static str] {
        &["velocity"]
    }

    fn codes(&self) -> Option<&'static [cubestep::Code]> {
        Some(&[cubestep::Code::Signed])
    }

    fn initial_state(&self, _: &str) -> f64 {
        0.5
    }

    fn needs_whole_tensors(&self) -> bool {
        true
    }

    fn lr_mut(&mut self) -> &mut f64 {
        &mut self.lr
    }

    fn coefficients(&self) -> Result<Vec<f64>, ErrorKind> {
        Sgd::new().momentum(0.5).coefficients()
    }
}

fn a_rule_chooses_its_first_state_and_keeps_tensors_whole(device: &Device) -> Result<()> {
    for moments in [MomentType::F32, MomentType::Bf16, MomentType::Block8] {
        let options = Options::new().precision(Precision::new().moments(moments));
        let mut optimizer =
            Optimizer::new(&smallest(device)?, Primed { lr: 1.0, limit: 0.0 }, options)?;
        refused(optimizer.add([Parameter::zeros("w", 5 * TILE)]), "the size of \"w\" in bytes")?;
        refused(
            optimizer.add([Parameter::zeros("w", TILE).range_of(0, 2 * TILE)]),
            "which needs whole tensors",
        )?;
        optimizer.add([Parameter::zeros("w", 5000)])?;
        optimizer.step([&Buffer::zeros(device, 5000)?])?;
        same_bits("the weights", &optimizer.read("w", "weights", ..)?, &[-0.25; 5000])?;
        optimizer.reset_state("w")?;
        same_bits("the state", &optimizer.read("w", "velocity", ..)?, &[0.5; 5000])?;
        same_bits("the weights", &optimizer.read("w", "weights", ..)?, &[-0.25; 5000])?;
        equal("the step count", optimizer.step_count("w")?, 0)?;
    }
    Ok(())
}
