//! The clock, and the table of results.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cubestep::Device;
use serde::{Deserialize, Serialize};

/// One measurement, as the JSON file has it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are those of the file")]
pub struct Row {
    pub workload: String,
    pub op: String,
    pub micros: f64,
    /// What the operation must move.
    pub bytes: u64,
}

impl Row {
    /// Wall clock over back-to-back `step`s and one `sync`: the median of five samples, once warm.
    pub fn time<E: Into<anyhow::Error>, F: Into<anyhow::Error>>(
        device: &Device,
        names: (&str, &str),
        bytes: usize,
        mut step: impl FnMut() -> Result<(), E>,
        sync: impl Fn() -> Result<(), F>,
    ) -> Result<Self> {
        Self::of_samples(device, names, bytes, |steps| {
            let start = Instant::now();
            (0..steps).try_for_each(|_| step()).map_err(Into::into)?;
            sync().map_err(Into::into)?;
            Ok(start.elapsed())
        })
    }

    /// [`time`](Self::time), for a caller that runs the clock itself: `run` returns the time of so many steps.
    pub fn of_samples(
        device: &Device,
        names: (&str, &str),
        bytes: usize,
        mut run: impl FnMut(u32) -> Result<Duration>,
    ) -> Result<Self> {
        const SAMPLE: Duration = Duration::from_millis(60);
        let mut sample = |steps| run(steps).map(|time| time / steps);
        sample(1)?;
        // Under Vulkan, a card that has been idle runs at less than half its speed for some 300 ms.
        let warm_up =
            if device.client().name().starts_with("wgpu") { 12 * SAMPLE } else { Duration::ZERO };
        let start = Instant::now();
        let mut steps = 3;
        loop {
            steps = (SAMPLE.div_duration_f64(sample(steps)?) as u32).clamp(3, 2000);
            if start.elapsed() >= warm_up {
                break;
            }
        }
        let mut samples = (0..5).map(|_| sample(steps)).collect::<Result<Vec<_>>>()?;
        samples.sort();
        Ok(Self::once(names, bytes, samples[2]))
    }

    pub(crate) fn once((workload, op): (&str, &str), bytes: usize, time: Duration) -> Self {
        Self {
            workload: workload.into(),
            op: op.into(),
            micros: time.as_secs_f64() * 1e6,
            bytes: bytes as u64,
        }
    }

    /// The speed at which the bytes moved.
    pub fn gigabytes_per_second(&self) -> f64 {
        self.bytes as f64 / self.micros / 1e3
    }
}

/// Writes `rows` as JSON.
pub fn save(rows: &[Row], path: &Path) -> Result<()> {
    std::fs::write(path, serde_json::to_string_pretty(rows)? + "\n")
        .with_context(|| path.display().to_string())
}

/// Rows, each printed as it comes. The first is the fastest copy, which sets the limit.
pub(crate) struct Table(Vec<Row>);

impl Table {
    pub fn new(copies: &[Row]) -> Result<Self> {
        let fastest =
            copies.iter().min_by(|a, b| a.micros.total_cmp(&b.micros)).context("no copy ran")?;
        println!("The limit is the speed of the fastest copy: {}", fastest.op);
        println!("{:<16} {:<30} {:>11} {:>9} {:>7}", "workload", "op", "µs", "GB/s", "share");
        let mut table = Self(Vec::new());
        table.push(Row { workload: "flat".into(), op: "copy".into(), ..fastest.clone() });
        Ok(table)
    }

    pub fn push(&mut self, row: Row) {
        let speed = row.gigabytes_per_second();
        let share = 100.0 * speed / self.0.first().unwrap_or(&row).gigabytes_per_second();
        println!(
            "{:<16} {:<30} {:>11.1} {speed:>9.1} {share:>6.1}%",
            row.workload, row.op, row.micros
        );
        self.0.push(row);
    }

    pub fn rows(&self) -> &[Row] {
        &self.0
    }
}
