//! Runs conformance vectors through the public API. `tests/vectors/README.md` has their format.

mod files;
mod format;
mod operations;
mod optimizer;
mod packed;
mod rule;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use cubestep::Device;
use include_dir::{Dir, include_dir};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

static BUILT_IN: Dir = include_dir!("$CARGO_MANIFEST_DIR/vectors");

/// The name and the contents of each vector of the repository.
pub(crate) fn built_in() -> impl Iterator<Item = (String, &'static [u8])> {
    let files = BUILT_IN.dirs().flat_map(Dir::files);
    files.map(|file| (file.path().with_extension("").display().to_string(), file.contents()))
}

/// The inputs of one `op`.
trait Vector: DeserializeOwned {
    type Expected: DeserializeOwned;
    type Got;

    /// Only the library's own errors may come out of this.
    fn run(&self, device: &Device) -> cubestep::Result<Self::Got>;

    fn compare(got: Self::Got, want: Self::Expected, tolerance: f64) -> Result<()>;

    /// Refuses a file that [`Vector::run`] could not follow.
    fn validate(&self) -> Result<()> {
        Ok(())
    }
}

fn run_as<V: Vector>(device: &Device, json: &Value) -> Result<()> {
    let vector = V::deserialize(json)?;
    vector.validate()?;
    if json["expect"] == "error" {
        return match vector.run(device) {
            Ok(_) => bail!("the library returned no error"),
            Err(_) => Ok(()),
        };
    }
    let want = V::Expected::deserialize(&json["expect"]).context("expect")?;
    let tolerance = json["tolerance"].as_f64().context("there is no tolerance")?;
    V::compare(vector.run(device)?, want, tolerance)
}

/// Runs the vector whose file holds `contents`.
pub(crate) fn run(device: &Device, contents: &[u8]) -> Result<()> {
    // Editors on Windows may add a byte order mark.
    let json: Value =
        serde_json::from_slice(contents.strip_prefix(b"\xef\xbb\xbf").unwrap_or(contents))
            .context("the file is not JSON in UTF-8")?;
    match json["op"].as_str().context("there is no op")? {
        "adam" => run_as::<operations::Adam>(device, &json),
        "sumsq" => run_as::<operations::Sumsq>(device, &json),
        "divide" => run_as::<operations::Divide>(device, &json),
        "optimizer" => run_as::<optimizer::Model>(device, &json),
        "packed" => run_as::<packed::Scene>(device, &json),
        "rule" => run_as::<rule::Run>(device, &json),
        other => bail!("unknown op {other:?}"),
    }
}

/// Runs each of `paths`, or the JSON files beneath it, and prints the failures and the counts.
/// Returns whether there were some and all passed.
pub fn run_paths(device: &Device, paths: &[PathBuf]) -> bool {
    files::run_files(paths, |contents| {
        let run = std::panic::AssertUnwindSafe(|| run(device, contents));
        std::panic::catch_unwind(run).unwrap_or_else(|_| Err(anyhow!("it panicked")))
    })
}
