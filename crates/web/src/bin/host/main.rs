//! The host's side of all that runs in a browser. `cargo xtask` builds the WebAssembly modules, and calls this.

mod chromium;
#[path = "../../../../../tests/src/vectors/files.rs"]
mod files;
mod site;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use clap::Parser;
use libtest_mimic::{Arguments, Trial};

use chromium::Chromium;
use site::Site;

/// cubestep in a browser
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
struct Cli {
    /// The folder with the WebAssembly modules
    #[arg(long, hide = true)]
    modules: PathBuf,
    #[arg(long, hide = true, default_value = "chromium")]
    chromium: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Serve a page that fits Gaussians to a picture
    Web {
        /// The port on 127.0.0.1; with 0, any free port
        #[arg(long, default_value_t = 8080)]
        port: u16,
    },
    /// Run the conformance suite
    Suite {
        #[arg(long, value_parser = ["browser"])]
        backend: String,
        /// Leave out the tests whose names contain this
        #[arg(long)]
        skip: Vec<String>,
        /// Run only the tests whose names contain one of these
        filter: Vec<String>,
    },
    /// Run conformance vectors
    Vectors {
        #[arg(long, value_parser = ["browser"])]
        backend: String,
        /// Files, or folders to search for JSON files
        #[arg(required = true)]
        paths: Vec<PathBuf>,
    },
}

fn serve(module: &Path, port: u16) -> Result<bool> {
    let site = Site::open(module, port)?;
    println!("Open {} in a browser with WebGPU. Ctrl-C stops the server.", site.url());
    for request in site.server.incoming_requests() {
        site.serve(request).unwrap_or_else(|error| eprintln!("a request failed: {error:#}"));
    }
    Ok(true)
}

fn suite(mut chromium: Chromium, filter: &[String], skip: Vec<String>) -> Result<bool> {
    let tests: Vec<(String, bool)> = serde_json::from_str(&chromium.run("list", &[])?)?;
    let chromium = Arc::new(Mutex::new(chromium));
    let trials = tests.into_iter().map(|(name, can_run)| {
        let chromium = chromium.clone();
        let trial = Trial::test(format!("browser::{name}"), move || {
            Ok(chromium
                .lock()?
                .run("test", name.as_bytes())
                .map(drop)
                .map_err(|error| format!("{error:#}"))?)
        });
        trial.with_ignored_flag(!can_run)
    });
    let trials = trials
        .filter(|trial| filter.is_empty() || filter.iter().any(|part| trial.name().contains(part)));
    let arguments = Arguments { test_threads: Some(1), skip, ..Arguments::default() };
    let conclusion = libtest_mimic::run(&arguments, trials.collect());
    if conclusion.num_ignored > 0 {
        println!("The ignored tests need files or threads, which a page lacks.");
    }
    Ok(!conclusion.has_failed() && conclusion.num_passed > 0)
}

fn run(Cli { modules, chromium, command }: Cli) -> Result<bool> {
    let open = || Chromium::open(&chromium, &modules.join("suite.wasm"));
    match command {
        Command::Web { port } => serve(&modules.join("page.wasm"), port),
        Command::Suite { filter, skip, .. } => suite(open()?, &filter, skip),
        Command::Vectors { paths, .. } => {
            let mut chromium = open()?;
            Ok(files::run_files(&paths, |contents| chromium.run("vector", contents).map(drop)))
        }
    }
}

fn main() -> ExitCode {
    let passed = run(Cli::parse()).inspect_err(|error| eprintln!("error: {error:#}"));
    if passed.unwrap_or(false) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
