//! Runs the programs that cargo has built.

use std::io::{Read, Write};
use std::process::{Command, ExitStatus};
use std::sync::Mutex;
use std::time::Instant;

use anyhow::{Context, Result, bail};

/// A program ended with this exit code, and has said why.
#[derive(Debug)]
pub struct Failed(pub u8);

impl std::fmt::Display for Failed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the program ended with code {}", self.0)
    }
}

impl std::error::Error for Failed {}

fn outcome(status: ExitStatus) -> Result<()> {
    match status.code() {
        Some(0) => Ok(()),
        Some(code) => Err(Failed(code as u8).into()),
        None => bail!("the program ended with {status}"),
    }
}

pub fn run(command: &mut Command) -> Result<()> {
    outcome(command.status().with_context(|| format!("{command:?} did not start"))?)
}

/// Runs `commands` one after another, until one fails.
pub fn run_in_turn(commands: Vec<Command>) -> Result<()> {
    for mut command in commands {
        eprintln!("$ {command:?}");
        let start = Instant::now();
        run(&mut command)?;
        eprintln!("That took {:.0?}.", start.elapsed());
    }
    Ok(())
}

/// Runs `commands`, as many at a time as there are cores, and prints each one's output when it ends.
/// After a failure, no further command starts.
pub fn run_side_by_side(commands: Vec<Command>) -> Result<()> {
    let waiting = Mutex::new(commands.into_iter());
    let lock = || waiting.lock().expect("no thread panics with the lock");
    let next = || lock().next();
    let work = || {
        while let Some(command) = next() {
            run_and_print(command).inspect_err(|_| lock().by_ref().for_each(drop))?;
        }
        Ok(())
    };
    let cores = std::thread::available_parallelism()?.get();
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("no worker panics"))
    })
}

fn run_and_print(mut command: Command) -> Result<()> {
    let description = format!("{command:?}");
    eprintln!("Starting {description}");
    let start = Instant::now();
    let (mut reader, writer) = std::io::pipe()?;
    let mut child = command.stdout(writer.try_clone()?).stderr(writer).spawn()?;
    // The command holds the pipe's other end, which must close for the read to end.
    drop(command);
    let mut output = Vec::new();
    reader.read_to_end(&mut output)?;
    let status = child.wait()?;

    let mut stdout = std::io::stdout().lock();
    writeln!(stdout, "$ {description}")?;
    stdout.write_all(&output)?;
    writeln!(stdout, "That took {:.0?}.", start.elapsed())?;
    outcome(status)
}
