//! The files of a model's folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const WEIGHTS: &str = "model.safetensors";
/// A large model has this list of its files in place of `WEIGHTS`.
pub const INDEX: &str = "model.safetensors.index.json";

/// Files that a model may lack. Training does not read them, but they belong with its result.
pub const COMPANIONS: [&str; 4] = [
    "chat_template.jinja",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
];

pub struct Source {
    /// What Hugging Face's `from_pretrained` takes: the name on the hub, or an absolute path.
    pub name: String,
    pub folder: PathBuf,
}

impl Source {
    pub fn path(&self, file: &str) -> PathBuf {
        self.folder.join(file)
    }

    /// The names of the files that hold the weights.
    pub fn weight_files(&self) -> Result<BTreeSet<String>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }

        if self.path(WEIGHTS).exists() || !self.path(INDEX).exists() {
            return Ok([WEIGHTS.into()].into());
        }
        let index: Index = read_json(&self.path(INDEX))?;
        for file in index.weight_map.values() {
            let is_in_folder = Path::new(file).file_name() == Some(file.as_ref());
            ensure!(is_in_folder, "{INDEX} lists {file:?}, which is outside the model's folder");
        }
        Ok(index.weight_map.into_values().collect())
    }
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}
