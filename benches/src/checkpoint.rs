//! Saving and loading GPT-2, each beside the plain work that it cannot do without.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::time::Instant;

use crate::choice::{Choice, Moments};
use anyhow::{Result, ensure};
use cubecl::bytes::Bytes;
use cubestep::{Buffer, Device, SaveOptions};

use crate::timing::{Row, Table};
use crate::{input, memory};

/// The bytes that plain reads, writes and transfers move at a time.
const PIECE: usize = 4 << 20;

/// The median of three runs, in microseconds.
fn time(mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut once = || {
        let start = Instant::now();
        work().map(|()| start.elapsed().as_secs_f64() * 1e6)
    };
    let mut samples = [once()?, once()?, once()?];
    samples.sort_by(f64::total_cmp);
    Ok(samples[1])
}

/// The time to fetch `held` bytes from the device and to write and sync `size`, and the time to read `size`
/// twice and to send `held`.
fn plain(device: &Device, path: &Path, size: usize, held: usize) -> Result<[f64; 2]> {
    let client = device.client();
    let buffer = input::upload(device, 0, 0..PIECE / 4)?;
    let handle = buffer.handle().0;
    let mut piece = client.read_one(buffer.handle().0.clone())?.to_vec();
    let save = time(|| {
        (0..held.div_ceil(PIECE)).try_for_each(|_| client.read_one(handle.clone()).map(drop))?;
        let mut file = File::create(path)?;
        (0..size.div_ceil(PIECE)).try_for_each(|_| file.write_all(&piece))?;
        Ok(file.sync_all()?)
    })?;
    let load = time(|| {
        for _ in 0..2 {
            let mut file = File::open(path)?;
            while file.read(&mut piece)? > 0 {}
        }
        for index in 0..held.div_ceil(PIECE) {
            client.write(handle, Bytes::from_bytes_vec(piece.clone()));
            (index % 8 == 7).then(|| device.sync()).transpose()?;
        }
        Ok(device.sync()?)
    })?;
    fs::remove_file(path)?;
    Ok([save, load])
}

pub fn measure(device: &Device, table: &mut Table) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("checkpoint");
    let wide = Choice::default();
    let narrow = crate::subject::narrow(Moments::Block8);
    for (name, choice, options) in [
        ("f32", wide, SaveOptions::new()),
        ("8bit_compact", narrow, SaveOptions::new().compact()),
        ("8bit_as_f32", narrow, SaveOptions::new()),
    ] {
        let mut optimizer = memory::optimizer(device, choice)?;
        let grads = optimizer
            .parts()
            .iter()
            .map(|part| Buffer::from_f32(device, choice.dtype(), &input::values(1, part.range())));
        let grads = grads.collect::<Result<Vec<_>, _>>()?;
        optimizer.step(&grads)?;
        let want = optimizer.read("4", "exp_avg_sq", ..)?;

        let save = time(|| Ok(optimizer.save_with(&path, &options)?))?;
        optimizer.step(&grads)?;
        let load = time(|| Ok(optimizer.load(&path).map(drop)?))?;
        ensure!(optimizer.read("4", "exp_avg_sq", ..)? == want, "the loaded state differs");

        let bytes = fs::metadata(&path)?.len();
        let held = optimizer.footprint().total();
        let [plain_save, plain_load] = plain(device, &path, bytes as usize, held as usize)?;
        for (op, micros) in
            [("save", save), ("plain_save", plain_save), ("load", load), ("plain_load", plain_load)]
        {
            table.push(Row {
                workload: "checkpoint".into(),
                op: format!("{name}_{op}"),
                micros,
                bytes,
            });
        }
        let [file, state] = [bytes, held].map(|bytes| bytes as f64 / f64::from(1 << 20));
        println!(
            "checkpoint {name}: {file:.1} MiB for {state:.1} of state; {:.2} and {:.2} times the plain save and load",
            save / plain_save,
            load / plain_load
        );
    }
    Ok(())
}
