//! The folder of a run: its last checkpoint, and its result as Hugging Face's libraries load it.
//!
//! A checkpoint is a folder `checkpoint-STEP`. It gets that name only when it is whole, so a run
//! that is killed never pairs one step's weights with another step's state.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cubestep_candle::Optimizer;
use safetensors::SafeTensors;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::args::{Settings, WeightType};
use crate::llama::Llama;
use crate::source::{self, Source, read_json};
use crate::weights::ADAPTED;

/// Marks a folder as a run's. The process that trains holds a lock on it.
const LOCK: &str = "finetune.lock";
const CHECKPOINT_PREFIX: &str = "checkpoint-";
const UNFINISHED: &str = "unfinished-checkpoint";

const WEIGHTS: &str = "weights.safetensors";
const STATE: &str = "optimizer.safetensors";
const PROGRESS: &str = "progress.json";

/// What a run must share with the run that it resumes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    settings: Value,
    model_checksum: u32,
    text_checksum: u32,
}

impl Identity {
    pub fn new(settings: &Settings, model_checksum: u32, text_checksum: u32) -> Self {
        let mut json = json!(settings);
        json["lr"] = json!(settings.peak_lr());
        Self { settings: json, model_checksum, text_checksum }
    }

    fn check_resumes(&self, earlier: &Self) -> Result<()> {
        ensure!(self.model_checksum == earlier.model_checksum, "that run has another model");
        ensure!(self.text_checksum == earlier.text_checksum, "that run has another text");
        for (option, value) in self.settings.as_object().into_iter().flatten() {
            let earlier = &earlier.settings[option];
            ensure!(value == earlier, "that run has --{option} as {earlier}, and not as {value}");
        }
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
struct Progress {
    identity: Identity,
    losses: Vec<f32>,
    /// The optimizer's file has checksums of its own, and the file of the weights has none.
    weights_checksum: u32,
}

pub struct Output {
    folder: PathBuf,
    identity: Identity,
    _lock: File,
}

impl Output {
    /// Takes the folder for a run of `steps`, and returns the losses of the steps that it has had.
    pub fn open(folder: &Path, identity: Identity, steps: usize) -> Result<(Self, Vec<f32>)> {
        let name = folder.display();
        let lock = lock(folder).with_context(|| format!("cannot use {name} as --out"))?;
        let output = Self { folder: folder.into(), identity, _lock: lock };
        let losses = output.earlier_losses(steps).with_context(|| {
            format!("cannot resume the run in {name}; for a new run, choose another --out")
        })?;
        Ok((output, losses))
    }

    fn earlier_losses(&self, steps: usize) -> Result<Vec<f32>> {
        let Some(step) = checkpoint_steps(&self.folder)?.into_iter().max() else {
            return Ok(Vec::new());
        };
        let progress: Progress = read_json(&self.checkpoint(step).join(PROGRESS))?;
        self.identity.check_resumes(&progress.identity)?;
        ensure!(progress.losses.len() == step, "the checkpoint of step {step} is another step's");
        ensure!(step <= steps, "that run has had {step} steps, which is more than --steps {steps}");
        let weights = self.checkpoint(step).join(WEIGHTS);
        ensure!(
            checksum(&weights)? == progress.weights_checksum,
            "{} is damaged",
            weights.display()
        );
        Ok(progress.losses)
    }

    fn checkpoint(&self, step: usize) -> PathBuf {
        self.folder.join(format!("{CHECKPOINT_PREFIX}{step}"))
    }

    /// Saves a checkpoint after the steps of `losses`, and then removes the earlier one.
    pub fn save(&self, losses: &[f32], model: &Llama, optimizer: &Optimizer) -> Result<()> {
        let unfinished = self.folder.join(UNFINISHED);
        fs::create_dir_all(&unfinished)?;
        model.weights.trained.save(unfinished.join(WEIGHTS))?;
        optimizer.save(unfinished.join(STATE), &Default::default())?;
        let progress = Progress {
            identity: self.identity.clone(),
            losses: losses.into(),
            weights_checksum: checksum(&unfinished.join(WEIGHTS))?,
        };
        fs::write(unfinished.join(PROGRESS), serde_json::to_vec(&progress)?)?;
        // The optimizer syncs its own file.
        for file in [WEIGHTS, PROGRESS] {
            File::options().write(true).open(unfinished.join(file))?.sync_all()?;
        }

        let earlier_steps = checkpoint_steps(&self.folder)?;
        fs::rename(&unfinished, self.checkpoint(losses.len()))?;
        for step in earlier_steps {
            fs::remove_dir_all(self.checkpoint(step))?;
        }
        Ok(())
    }

    pub fn load(&self, step: usize, model: &Llama, optimizer: &mut Optimizer) -> Result<()> {
        let checkpoint = self.checkpoint(step);
        let unreadable = || format!("cannot load {}", checkpoint.display());
        // A clone of a `VarMap` has the same variables.
        model.weights.trained.clone().load(checkpoint.join(WEIGHTS)).with_context(unreadable)?;
        optimizer.load(checkpoint.join(STATE)).with_context(unreadable)?;
        Ok(())
    }

    /// Writes the weights of a checkpoint as a model for `transformers` or as an adapter for PEFT,
    /// with the tokenizer beside them.
    pub fn export(&self, step: usize, source: &Source, settings: &Settings) -> Result<()> {
        let (weights_file, config_file, config) = if settings.full {
            (source::WEIGHTS, source::CONFIG, model_config(source, settings)?)
        } else {
            ("adapter_model.safetensors", "adapter_config.json", adapter_config(source, settings))
        };
        let weights = fs::read(self.checkpoint(step).join(WEIGHTS))?;
        let tensors = SafeTensors::deserialize(&weights)?.tensors();
        // Version 4 of `transformers` needs this metadata, which `VarMap::save` does not write.
        let metadata = [("format".into(), "pt".into())].into();
        safetensors::serialize_to_file(tensors, Some(metadata), &self.folder.join(weights_file))?;
        fs::write(self.folder.join(config_file), serde_json::to_vec_pretty(&config)?)?;
        for file in [source::TOKENIZER].into_iter().chain(source::COMPANIONS) {
            if source.path(file).exists() {
                // Unlike a copy, this does not pass on the permissions of a read-only file.
                fs::write(self.folder.join(file), fs::read(source.path(file))?)?;
            }
        }
        Ok(())
    }
}

fn checksum(path: &Path) -> Result<u32> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(crc32fast::hash(&bytes))
}

fn checkpoint_steps(folder: &Path) -> Result<Vec<usize>> {
    let step_of = |name: &String| name.strip_prefix(CHECKPOINT_PREFIX)?.parse().ok();
    Ok(names_in(folder)?.iter().filter_map(step_of).collect())
}

fn names_in(folder: &Path) -> Result<Vec<String>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
}

/// Makes the folder if need be, and locks it. Refuses a folder that has something to lose, unless
/// its run can be resumed.
fn lock(folder: &Path) -> Result<File> {
    fs::create_dir_all(folder)?;
    let path = folder.join(LOCK);
    let is_unused = names_in(folder)?.iter().all(|name| name == LOCK || name == UNFINISHED);
    let has_run = path.exists() && !checkpoint_steps(folder)?.is_empty();
    ensure!(is_unused || has_run, "the folder has other files, and no run to resume");
    let file = File::create(path)?;
    file.try_lock().context("another process is training there")?;
    Ok(file)
}

/// The pretrained model's config, with the type of the new weights. `transformers` rounds the weights
/// to the type in the config, which would undo the small changes of a fine-tuning.
fn model_config(source: &Source, settings: &Settings) -> Result<Value> {
    let mut config: Value = read_json(&source.path(source::CONFIG))?;
    let dtype = match settings.weights {
        WeightType::F32 => "float32",
        WeightType::Bf16 => "bfloat16",
    };
    config["dtype"] = dtype.into();
    config["torch_dtype"] = dtype.into();
    Ok(config)
}

fn adapter_config(source: &Source, settings: &Settings) -> Value {
    json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.name,
        "target_modules": ADAPTED,
        "r": settings.rank,
        // PEFT multiplies an adapter's output by `lora_alpha / r`.
        "lora_alpha": settings.rank,
    })
}
