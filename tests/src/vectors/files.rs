//! Finds the files of vectors. The browser's host includes this file too.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use walkdir::WalkDir;

/// Calls `run` with the contents of each of `paths`, or of the JSON files beneath it, and prints the failures and the counts.
/// Returns whether there were some and all passed.
pub fn run_files(paths: &[PathBuf], mut run: impl FnMut(&[u8]) -> Result<()>) -> bool {
    let mut passed = 0;
    let mut failed = 0;
    for entry in
        paths.iter().flat_map(|path| WalkDir::new(path).follow_links(true).sort_by_file_name())
    {
        let outcome = match entry {
            Ok(entry) => {
                let path = entry.path();
                let is_json = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("json"));
                if entry.file_type().is_dir() || (entry.depth() > 0 && !is_json) {
                    continue;
                }
                std::fs::read(path)
                    .map_err(Into::into)
                    .and_then(|contents| run(&contents))
                    .with_context(|| path.display().to_string())
            }
            Err(error) => Err(anyhow!("{error}")),
        };
        match outcome {
            Ok(()) => passed += 1,
            Err(error) => {
                failed += 1;
                println!("FAILED {error:#}");
            }
        }
    }
    println!("{passed} passed, {failed} failed");
    failed == 0 && passed > 0
}
