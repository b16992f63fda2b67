//! What the adapter writes: the pieces of a `Learner`'s record, and the notes for the converter.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use burn::module::{Lora, Param};
use burn::nn::{BatchNormConfig, EmbeddingConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::train::checkpoint::{Checkpointer, FileCheckpointer};
use burn::train::{InferenceStep, TrainOutput, TrainStep};
use burn_pack::{Header, MAX_FILE_SIZE, Reader, aligned_data_section_start};
use cubestep::Checkpoint;
use cubestep_burn::{Optimizer, OptimizerCheckpointer};
use cubestep_tests::compare::{equal, same_bits};
use serde_json::{Value, json};

use super::learner::{launch, plain, training, training_on};
use super::models::Small;
use super::{Case, fails, list, random, same_weights};

pub const CASES: &[Case] = list![
    a_large_state_is_recorded_in_pieces,
    a_record_that_is_too_large_for_burn_opens,
    a_checkpoint_says_how_it_differs_from_pytorch,
];

/// A model whose moments need two pieces of a record.
#[derive(Module, Debug)]
struct Large {
    weights: Param<Tensor<1>>,
}

impl TrainStep for Large {
    type Input = u64;
    type Output = ();

    fn step(&self, _: u64) -> TrainOutput<()> {
        let mut grads = GradientsParams::new();
        grads.register(self.weights.id, self.weights.val().inner() * 2.0);
        TrainOutput { grads, item: () }
    }
}

impl InferenceStep for Large {
    type Input = u64;
    type Output = ();

    fn step(&self, _: u64) {}
}

fn a_large_state_is_recorded_in_pieces(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("checkpoint/optim-1.bpk");
    let new = || Large { weights: Param::from_tensor(random(1, [2_200_000], device)) };
    let two_epochs = || training_on(device, folder.path(), &[0]).num_epochs(2);
    let straight = launch(two_epochs(), new(), plain)?;
    equal("the pieces", Reader::from_file(&file)?.tensor_names().len(), 2)?;
    same_weights(&launch(two_epochs().checkpoint(1), new(), plain)?, &straight)?;

    let mut optim = plain(&new())?;
    optim.import_burn(folder.path().join("checkpoint/optim-2.bpk"))?;
    let moments = |optim: &Optimizer| optim.inner().read("weights", "exp_avg_sq", ..);
    same_bits("the moments", &moments(&optim)?, &moments(&straight.optimizer())?)
}

/// Rewrites a record so that Burn refuses both its size and that of a tensor. The new tensor is a
/// hole in the file, which takes no room.
fn inflate(path: &Path) -> Result<()> {
    let reader = Reader::from_file(path)?;
    let name = reader.tensor_names()[0];
    let state = reader.tensor_data(name)?;
    let entry = |start: u64, len: u64| json!({"dtype": "U8", "shape": [len], "data_offsets": [start, start + len]});
    let len = state.len() as u64;
    let index = json!({"tensors": {name: entry(0, len), "hole": entry(len, MAX_FILE_SIZE)}});
    let mut index_bytes = Vec::new();
    ciborium::into_writer(&index, &mut index_bytes)?;

    let mut bytes = Header::new(index_bytes.len() as u32).into_bytes().to_vec();
    bytes.extend(&index_bytes);
    bytes.resize(aligned_data_section_start(index_bytes.len()), 0);
    bytes.extend(state);
    let mut file = File::create(path)?;
    file.write_all(&bytes)?;
    Ok(file.set_len(bytes.len() as u64 + MAX_FILE_SIZE)?)
}

fn a_record_that_is_too_large_for_burn_opens(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let checkpoints = folder.path().join("checkpoint");
    let file = checkpoints.join("optim-1.bpk");
    let straight = launch(training(device, folder.path(), 2), Small::new(device), plain)?;
    inflate(&file)?;
    ensure!(Reader::from_file(&file).is_err(), "Burn reads the record");

    let mut optim = plain(&Small::new(device))?;
    optim.import_burn(&file)?;
    equal("the step count", optim.inner().step_count("head.bias")?, 4)?;
    let resuming = training(device, folder.path(), 2).checkpoint(1).with_custom_checkpointers(
        FileCheckpointer::new(&checkpoints, "model"),
        OptimizerCheckpointer::new(&checkpoints),
        FileCheckpointer::new(&checkpoints, "scheduler"),
    );
    same_weights(&launch(resuming, Small::new(device), plain)?, &straight)?;

    let cut = checkpoints.join("optim-2.bpk");
    let whole = std::fs::read(&cut)?;
    std::fs::write(&cut, &whole[..whole.len() - 1])?;
    fails(optim.import_burn(&cut), "the file ends before")?;
    ensure!(OptimizerCheckpointer::new(&checkpoints).restore(2).is_err(), "a cut record loads");
    Ok(())
}

fn a_checkpoint_says_how_it_differs_from_pytorch(device: &Device) -> Result<()> {
    let model = (
        Small::layer(0, [4, 4], device),
        BatchNormConfig::new(4).init(device),
        EmbeddingConfig::new(4, 4).init(device),
        Small::layer(0, [4, 4], device).apply_lora(Lora::new(2, 4.0)),
    );
    let file = tempfile::NamedTempFile::new()?;
    plain(&model)?.save(&file)?;
    let checkpoint = Checkpoint::open(&file)?;
    let notes = checkpoint.metadata().get("cubestep-burn").context("the file has no notes")?;
    let notes: Value = serde_json::from_str(notes)?;
    let transposed = json!(["0.weight", "3.weight.lora.a", "3.weight.lora.b"]);
    equal("the transposed tensors", &notes["transposed"], &transposed)?;
    let torch_names = json!({
        "0.weight": "0.weight",
        "0.bias": "0.bias",
        "1.gamma": "1.weight",
        "1.beta": "1.bias",
        "2.weight": "2.weight",
        "3.weight.lora.a": "3.lora_A.weight",
        "3.weight.lora.b": "3.lora_B.weight",
    });
    equal("PyTorch's names", &notes["torch_names"], &torch_names)
}
