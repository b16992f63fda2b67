//! Matrices in blocks under Muon.

use anyhow::Result;
use cubestep::{Muon, Recipe, Sgd};

use super::Case;
use super::trainer::{Framework, Model, upwards};
use crate::compare::{close, refused};
use crate::oracle::MuonState;
use crate::suite::list;

pub const CASES: &[Case] = list![each_block_of_outputs_steps_as_it_would_alone];

fn each_block_of_outputs_steps_as_it_would_alone(framework: &dyn Framework) -> Result<()> {
    let muon = Muon::new().matrix_instructions(false).normuon(true);
    let recipe = Recipe::new(Sgd::new().lr(1.0)).muon(muon.clone(), "head.*");
    let too_few = recipe.clone().blocks("layers.0.*", &[4, 4]);
    refused(framework.start(too_few, Model::filled(0.0)), "has 16 outputs")?;

    let blocks = [12, 2, 2];
    let mut trainer = framework.start(recipe.blocks("layers.0.*", &blocks), Model::filled(0.0))?;
    trainer.step(&upwards)?;
    let path = framework.checkpoint_path();
    trainer.save(&path)?;
    trainer.restore(&path, &Default::default())?;
    let alone = blocks.map(|outputs| {
        let mut block = MuonState::new(vec![0.0; outputs * 8]);
        block.step(&muon.clone().lr(1.0), &[outputs, 8], &vec![-1.0; outputs * 8]);
        block.weights
    });
    close("the weights", &trainer.weights()?["layers.0.weight"], &alone.concat(), 1e-3)
}
