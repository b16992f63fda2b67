//! What a training loop meets beside warm steps: logging, a changing set of gradients, and its first step.

use std::process::Command;
use std::time::{Duration, Instant};

use crate::choice::{Choice, Moments};
use anyhow::{Context, Result, ensure};
use cubestep::Device;

use crate::fitting::llama8b;
use crate::model::gpt2;
use crate::subject::{Subject, narrow};
use crate::timing::{Row, Table};

/// Each of these clips its gradients.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Model {
    Gpt2,
    Narrow,
    Lora,
    Llama8b,
}

impl Model {
    pub const SMALL: [Self; 3] = [Self::Gpt2, Self::Narrow, Self::Lora];

    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    fn subject(self, device: &Device) -> Result<Subject> {
        let (lengths, choice) = match self {
            Self::Gpt2 => (gpt2(), Choice::default()),
            Self::Narrow => (gpt2(), narrow(Moments::Block8)),
            Self::Lora => (vec![65_536; 448], Choice::default()),
            Self::Llama8b => (llama8b(), narrow(Moments::Block8)),
        };
        Subject::new(device, &lengths, choice, true)
    }
}

/// Steps with and without logging, and steps on changing tensors.
pub fn measure(device: &Device, table: &mut Table, model: Model) -> Result<()> {
    let mut subject = model.subject(device)?;
    let name = model.name();
    subject.check_step()?;
    table.push(changing(&mut subject, &name)?);

    let bytes = subject.bytes;
    let mut late = None;
    let mut time = |op, log: &mut dyn FnMut(&Subject) -> cubestep::Result<()>| {
        let step = || subject.step().and_then(|()| log(&subject));
        Row::time(device, (&name, op), bytes, step, || device.sync()).map(|row| table.push(row))
    };
    time("unlogged_step", &mut |_| Ok(()))?;
    time("step_and_late_summary", &mut |subject| {
        late.replace(subject.optimizer.summary()?)
            .map_or(Ok(()), |earlier| earlier.wait().map(drop))
    })?;
    time("step_and_summary", &mut |subject| subject.optimizer.summary()?.wait().map(drop))?;
    time("step_and_report", &mut |subject| subject.optimizer.report().map(drop))?;

    let recording = subject.optimizer.record(&subject.grads)?;
    let optimizer = &mut subject.optimizer;
    let replay =
        || optimizer.replay(&recording).and_then(|()| optimizer.summary()?.wait().map(drop));
    table.push(Row::time(device, (&name, "replay_and_summary"), bytes, replay, || device.sync())?);
    Ok(subject.optimizer.sync()?)
}

/// The mean of the 80 steps after the first, each on a new three quarters of the tensors. Nothing warms them up.
fn changing(subject: &mut Subject, name: &str) -> Result<Row> {
    const STEPS: u32 = 80;
    let mut rng = fastrand::Rng::with_seed(1);
    let start = Instant::now();
    for _ in 0..STEPS {
        // The parts of one tensor come and go together.
        let tensors = subject.optimizer.parts().chunk_by(|a, b| a.name() == b.name());
        let chosen: Vec<_> =
            tensors.flat_map(|parts| vec![rng.u8(..4) != 0; parts.len()]).collect();
        subject
            .optimizer
            .step(subject.grads.iter().zip(chosen).map(|(grad, is)| is.then_some(grad)))?;
    }
    subject.optimizer.device().sync()?;
    Ok(Row::once((name, "changing_step"), subject.bytes * 3 / 4, start.elapsed() / STEPS))
}

/// Prints the seconds of this process's first step.
pub fn print_first_step(device: &Device, model: Model) -> Result<()> {
    let mut subject = model.subject(device)?;
    device.sync()?;
    let start = Instant::now();
    subject.step()?;
    subject.optimizer.sync()?;
    println!("{}", start.elapsed().as_secs_f64());
    Ok(())
}

/// The first step in a process with empty caches, and then in a second process with those caches.
pub fn first_steps(device: &Device, table: &mut Table, model: Model) -> Result<()> {
    let backend = device.backend().context("the device has no backend")?;
    let caches = tempfile::tempdir()?;
    let name = model.name();
    let settings = "[compilation]\ncache = true\n\n[environment]\npath = \"local\"\n";
    std::fs::write(caches.path().join("cubecl.toml"), settings)?;
    for op in ["first_step", "first_step_again"] {
        let mut command = Command::new(std::env::current_exe()?);
        // The bundle chooses among its programs by this name.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::arg0(&mut command, "bench");
        let output = command
            .args(["--backend", &backend.to_string(), "--first-step-of", &name])
            .current_dir(&caches)
            .envs(
                ["CUDA_CACHE_PATH", "MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH"]
                    .map(|key| (key, caches.path())),
            )
            .output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let seconds = String::from_utf8(output.stdout)?.trim().parse()?;
        table.push(Row::once((&name, op), 0, Duration::from_secs_f64(seconds)));
    }
    Ok(())
}
