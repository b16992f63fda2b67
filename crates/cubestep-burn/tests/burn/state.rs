//! Whose state is whose: through new layers, freezing and two models, and from other optimizers.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result};
use burn::module::Param;
use burn::optim::{AdamConfig, GradientsParams, SgdConfig, momentum::MomentumConfig};
use burn::prelude::*;
use cubestep::Parameter;
use cubestep_burn::{Adam, Config, LoadOptions, Optimizer, Sgd, TorchImport};
use cubestep_tests::compare::{equal, same_bits};
use safetensors::SafeTensors;

use super::models::{Mixed, Small};
use super::training::train;
use super::{Case, all_close, burns_settings, fails, list, same_weights, settings, values};

pub const CASES: &[Case] = list![
    two_models_of_one_type_share_an_optimizer_and_resume,
    two_models_with_one_path_in_two_shapes_resume,
    a_replaced_layer_starts_afresh,
    a_layer_that_is_replaced_after_a_load_starts_afresh,
    a_frozen_clone_in_the_model_is_not_tied,
    a_run_resumes_across_freezing_and_unfreezing,
    burns_own_state_is_imported,
    pytorchs_state_is_imported_with_its_names_and_layout,
];

const LR: f64 = 0.05;

fn new_optimizer(model: &impl Module) -> Result<Optimizer> {
    Ok(Config::new(settings()).init(model)?)
}

/// `model` as a new process would have it from Burn's record, loaded into `empty`.
fn reloaded(model: &Small, empty: Small) -> Small {
    empty.load_record(model.clone().into_record())
}

fn two_models_of_one_type_share_an_optimizer_and_resume(device: &Device) -> Result<()> {
    let turns = |mut models: [Small; 2],
                 rounds: std::ops::Range<u64>,
                 step: &mut dyn FnMut(Small, GradientsParams) -> Small| {
        for round in rounds {
            let [first, second] = models;
            models = [
                first.trained(round..round + 1, &mut *step),
                second.trained(round + 50..round + 51, &mut *step),
            ];
        }
        models
    };
    let pair = || [Small::new(device), Small::new(device)];
    let file = tempfile::NamedTempFile::new()?;
    let models = pair();
    let mut burns = burns_settings().init();
    let mut optim = new_optimizer(&models[0])?;
    let models = turns(models, 0..2, &mut |model, grads| optim.step(LR, model, grads));
    optim.save(&file)?;
    let straight = turns(models.clone(), 2..4, &mut |model, grads| optim.step(LR, model, grads));
    all_close(
        &straight,
        &turns(pair(), 0..4, &mut |model, grads| burns.step(LR, model, grads)),
        1e-5,
    )?;

    let mut optim = new_optimizer(&Small::new(device))?;
    optim.load(&file)?;
    let models = models.map(|model| reloaded(&model, Small::new(device)));
    same_weights(
        &turns(models, 2..4, &mut |model, grads| optim.step(LR, model, grads)),
        &straight,
    )?;

    optim.load(&file)?;
    let with_other_ids = Small::new(device);
    let grads = with_other_ids.grads(0);
    fails(optim.try_step(LR, with_other_ids, grads).1, "several parameters")
}

fn a_replaced_layer_starts_afresh(device: &Device) -> Result<()> {
    for outputs in [3, 5] {
        let run = |step: &mut dyn FnMut(Small, GradientsParams) -> Small| {
            let model = Small::new(device).trained(0..2, &mut *step);
            Small { head: Small::layer(7, [4, outputs], device), ..model }.trained(2..4, step)
        };
        let mut optim = new_optimizer(&Small::new(device))?;
        let mut burns = burns_settings().init();
        let model = run(&mut |model, grads| optim.step(LR, model, grads));
        all_close(&model, &run(&mut |model, grads| burns.step(LR, model, grads)), 1e-5)?;
        equal(
            "the step counts",
            ["body.bias", "head.bias"].map(|path| optim.inner().step_count(path).ok()),
            [Some(4), Some(2)],
        )?;

        let file = tempfile::NamedTempFile::new()?;
        let mut resumed = new_optimizer(&model)?;
        optim.save(&file)?;
        resumed.load(&file)?;
        // The layer is replaced once more, between the load and the next step.
        let model = Small { head: Small::layer(9, [4, outputs], device), ..model };
        let [resumed, straight] = [resumed, optim].map(|mut optim| {
            model.clone().trained(4..6, |model, grads| optim.step(LR, model, grads))
        });
        same_weights(&resumed, &straight)?;
    }
    let mut optim = new_optimizer(&Small::new(device))?;
    let mut model = Small::new(device).trained(0..1, |model, grads| optim.step(LR, model, grads));
    model.head.weight =
        model.head.weight.map(|weights| weights.narrow(0, 0, 2).detach().require_grad());
    let grads = model.grads(0);
    fails(optim.try_step(LR, model, grads).1, "has changed its shape from [4, 3] to [2, 3]")
}

fn two_models_with_one_path_in_two_shapes_resume(device: &Device) -> Result<()> {
    let turn = |optim: &mut Optimizer, models: [Small; 2]| {
        models.map(|model| model.trained(0..1, |model, grads| optim.step(LR, model, grads)))
    };
    let models =
        [Small::new(device), Small { head: Small::layer(7, [4, 5], device), ..Small::new(device) }];
    let file = tempfile::NamedTempFile::new()?;
    let mut optim = new_optimizer(&models[0])?;
    let models = turn(&mut optim, models);
    optim.save(&file)?;
    let mut resumed = new_optimizer(&models[0])?;
    resumed.load(&file)?;
    same_weights(&turn(&mut resumed, models.clone()), &turn(&mut optim, models))?;
    resumed.save(&file)?;
    Ok(new_optimizer(&Small::new(device))?.load(&file)?)
}

/// Only the frozen layer shows that the model has kept its ids.
fn a_layer_that_is_replaced_after_a_load_starts_afresh(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let mut optim = new_optimizer(&Small::new(device))?;
    let model = Small::new(device).trained(0..2, |model, grads| optim.step(LR, model, grads));
    optim.save(&file)?;
    for outputs in [3, 5] {
        let mut optim = new_optimizer(&model)?;
        optim.load(&file)?;
        let tuned = Small {
            body: model.body.clone().no_grad(),
            head: Small::layer(7, [4, outputs], device),
            ..model.clone()
        };
        tuned.trained(0..1, |model, grads| optim.step(LR, model, grads));
        optim.report()?;
        equal("the step count", optim.inner().step_count("head.weight")?, 1)?;
    }
    Ok(())
}

/// A target network is such a clone, and has the ids of the network that is trained.
fn a_frozen_clone_in_the_model_is_not_tied(device: &Device) -> Result<()> {
    let online = Small::new(device);
    let mut model = (online.clone().no_grad(), online.clone(), online.clone().no_grad());
    let mut optim = new_optimizer(&model)?;
    let mut alone = new_optimizer(&online)?;
    for batch in 0..4 {
        let grads = model.1.loss(batch).backward();
        if batch % 2 == 0 {
            let grads = GradientsParams::from_grads(grads, &model);
            model = optim.step(LR, model, grads);
        } else {
            optim.step_in_place(LR, &mut model, grads)?;
        }
    }
    same_weights(
        &model,
        &(
            online.clone(),
            online.clone().trained(0..4, |model, grads| alone.step(LR, model, grads)),
            online,
        ),
    )
}

fn a_run_resumes_across_freezing_and_unfreezing(device: &Device) -> Result<()> {
    let with_body = |model: Small, is_trained: bool| {
        let set = |param: Param<Tensor<1>>| param.set_require_grad(is_trained);
        let body = burn::nn::Linear {
            weight: model.body.weight.set_require_grad(is_trained),
            bias: model.body.bias.map(set),
        };
        Small { body, ..model }
    };
    let file = tempfile::NamedTempFile::new()?;
    for phases in [[true, false, true], [false, true, true], [false, false, true]] {
        let mut straight = Small::new(device);
        let mut burns = burns_settings().init();
        let mut resumed = Small::new(device);
        for (phase, is_trained) in (0..).zip(phases) {
            let batches = 2 * phase..2 * phase + 2;
            straight = with_body(straight, is_trained)
                .trained(batches.clone(), |model, grads| burns.step(LR, model, grads));
            resumed = reloaded(&resumed, with_body(Small::new(device), is_trained));
            let mut optim = new_optimizer(&resumed)?;
            if phase > 0 {
                optim.load(&file)?;
            }
            resumed = resumed.trained(batches, |model, grads| optim.step(LR, model, grads));
            optim.save(&file)?;
        }
        all_close(&resumed, &straight, 1e-5)?;
    }

    // A parameter that the saved model never had is another matter.
    let mut smaller = Small::new(device);
    smaller.head.bias = None;
    let mut optim = new_optimizer(&with_body(smaller.clone(), false))?;
    fails(optim.load(&file), "\"head.bias\" is not expected")?;
    equal("the tensors after a refusal", optim.inner().parts().len(), 1)?;
    fails(new_optimizer(&smaller)?.load(&file), "\"head.bias\" is not expected")?;
    new_optimizer(&smaller)?.save(&file)?;
    let mut optim = new_optimizer(&Small::new(device))?;
    fails(optim.load(&file), "\"head.bias\" is missing")?;
    equal(
        "what is missing",
        optim.restore(&file, &LoadOptions::new().allow_missing())?.missing,
        vec!["head.bias".into()],
    )
}

fn burns_own_state_is_imported(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("optim.bpk");
    let pairs = [
        (burns_settings().init(), Config::new(settings())),
        (
            AdamConfig::new().with_beta_1(0.5).with_beta_2(0.75).with_amsgrad(true).init(),
            Config::new(Adam::new().betas((0.5, 0.75)).eps(1e-5).amsgrad(true)),
        ),
    ];
    for (mut burns, config) in pairs {
        let start = Small::new(device).trained(0..3, |model, grads| burns.step(LR, model, grads));
        burns.save(&file)?;
        let straight = start.clone().trained(3..6, |model, grads| burns.step(LR, model, grads));
        // By id, and then by path.
        for seen in [start.clone(), Small::new(device)] {
            let mut optim = config.clone().init(&seen)?;
            equal("what is missing", optim.import_burn(&file)?.missing.len(), 0)?;
            all_close(
                &start.clone().trained(3..6, |model, grads| optim.step(LR, model, grads)),
                &straight,
                1e-5,
            )?;
        }
    }

    let model = Small::new(device);
    fails(new_optimizer(&model)?.import_burn(&file), "has max_exp_avg_sq")?;
    fails(Config::new(Sgd::new()).init(&model)?.import_burn(&file), "has exp_avg")?;
    fails(new_optimizer(&Mixed::new(device))?.import_burn(&file), "has no parameter")?;
    let mut sgd = SgdConfig::new().with_momentum(Some(MomentumConfig::new())).init();
    let model = model.trained(0..1, |model, grads| sgd.step(LR, model, grads));
    sgd.save(&file)?;
    fails(new_optimizer(&model)?.import_burn(&file), "not that of Adam")?;
    model.clone().save_file(&file)?;
    fails(new_optimizer(&model)?.import_burn(&file), "has no state")?;
    std::fs::write(&file, "not a record")?;
    fails(new_optimizer(&model)?.import_burn(&file), "cannot be imported")
}

/// Writes the state of `optim` as the converter would have it from PyTorch, under the prefix `net.`.
fn save_as_pytorch(optim: &Optimizer, device: &Device, file: &Path) -> Result<()> {
    let ours = optim.inner();
    let mut theirs = cubestep::Optimizer::new(ours.device(), settings(), Default::default())?;
    for path in ours.parts().iter().map(|part| part.name()) {
        let name = format!("net.{}", path.replace("gamma", "weight").replace("beta", "bias"));
        let mut shape = ours.shape(path)?.context("it has no shape")?.to_vec();
        let rows = ["linear.weight", "column_major.weight"].contains(&path).then(|| shape[0]);
        rows.iter().for_each(|_| shape.reverse());
        theirs.add([Parameter::lent(&name, shape.iter().product()).shape(&shape)])?;
        theirs.set_step_count(&name, ours.step_count(path)?)?;
        for array in ["exp_avg", "exp_avg_sq"] {
            let state = Tensor::<1>::from_data(&ours.read(path, array, ..)?[..], device);
            let state = state.reshape([rows.unwrap_or(1) as i32, -1]).transpose();
            theirs.write(&name, array, 0, &values(&state))?;
        }
    }
    theirs.save(file, &BTreeMap::new())?;
    let bytes = std::fs::read(file)?;
    let mut metadata: HashMap<_, _> =
        SafeTensors::read_metadata(&bytes)?.1.metadata().clone().unwrap_or_default();
    metadata.remove("cubestep.checksums");
    metadata.insert("cubestep.origin".into(), "torch".into());
    Ok(safetensors::serialize_to_file(
        SafeTensors::deserialize(&bytes)?.tensors(),
        Some(metadata),
        file,
    )?)
}

fn pytorchs_state_is_imported_with_its_names_and_layout(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let mut source = new_optimizer(&Mixed::new(device))?;
    let model = train(&mut source, Mixed::new(device), 0..2);
    save_as_pytorch(&source, device, file.path())?;

    let mut optim = new_optimizer(&model)?;
    fails(optim.load(&file), "call `import_torch`")?;
    fails(optim.import_torch(&file, &TorchImport::new()), "is missing")?;
    let import = TorchImport::new().rename(|name| name.trim_start_matches("net.").into());
    fails(optim.import_torch(&file, &import.clone().transpose(|_| false)), "the shape of")?;
    optim.import_torch(&file, &import)?;
    for path in source.inner().parts().iter().map(|part| part.name()) {
        equal("the step count", optim.inner().step_count(path)?, 2)?;
        for array in ["exp_avg", "exp_avg_sq"] {
            same_bits(
                path,
                &optim.inner().read(path, array, ..)?,
                &source.inner().read(path, array, ..)?,
            )?;
        }
    }
    Ok(())
}
