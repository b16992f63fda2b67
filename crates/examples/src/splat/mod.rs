//! Fits 2D Gaussians to a picture. The renderer is host code; packed Adam steps, splits and prunes.

mod picture;
mod render;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use cubestep::packed::{Attribute, Column, Layout, Rows, Settings};
use cubestep::{Buffer, Device, PackedAdam};

use picture::Picture;
use render::{ANGLE, COLOUR, LOG_SCALE, POSITION, Splat, WIDTH};

const STEPS: u32 = 600;
const FIRST_SPLATS: usize = 100;
const MAX_SPLATS: usize = 1500;
const SCENE: &str = "splats";

#[derive(clap::Args)]
pub struct Args {
    /// A PNG or JPEG to fit, in place of the built-in picture
    #[arg(long, value_name = "FILE")]
    picture: Option<PathBuf>,
    /// Where to write the target and the fit, side by side, as a PNG
    #[arg(long, value_name = "FILE", default_value = "splat.png")]
    out: PathBuf,
}

/// Lengths are in pixels.
fn settings(target: &Picture) -> Settings {
    let (side, column) = (target.width.max(target.height) as f64, Column::new());
    Settings::new()
        .eps(1e-15)
        .max_update(None)
        .columns(POSITION..POSITION + 2, column.min(Some(-0.5 * side)).max(Some(1.5 * side)))
        .columns(
            LOG_SCALE..LOG_SCALE + 2,
            column.lr(0.03).min(Some(-0.7)).max(Some((0.5 * side).ln().max(0.0))),
        )
        .columns(ANGLE..ANGLE + 1, column.lr(0.03))
        .columns(COLOUR..COLOUR + 3, column.lr(0.01).min(Some(-1.0)).max(Some(1.0)))
}

fn scatter(target: &Picture) -> Vec<Splat> {
    let (mut rng, (width, height)) =
        (fastrand::Rng::with_seed(1), (target.width as f32, target.height as f32));
    let scale = (0.7 * (width * height / FIRST_SPLATS as f32).sqrt()).ln();
    (0..FIRST_SPLATS)
        .map(|_| {
            [rng.f32() * width, rng.f32() * height, scale, scale, 3.0 * rng.f32(), 0.1, 0.1, 0.1]
        })
        .collect()
}

fn download(adam: &PackedAdam) -> Result<Vec<Splat>> {
    Ok(bytemuck::cast_slice(&adam.weights(SCENE)?.read::<f32>()?).to_vec())
}

/// Drops the faint splats, and splits those that sit on the most error in two. Returns how many it dropped.
fn densify(adam: &mut PackedAdam, device: &Device, errors: &[f32]) -> Result<usize> {
    let splats = download(adam)?;
    let is_seen =
        |row: &u32| splats[*row as usize][COLOUR..].iter().any(|channel| channel.abs() > 0.02);
    let mut rows: Vec<u32> = (0..splats.len() as u32).filter(is_seen).collect();
    rows.sort_by(|&a, &b| errors[b as usize].total_cmp(&errors[a as usize]));
    let (parents, kept) = rows.split_at((rows.len() / 2).min(MAX_SPLATS - rows.len()));
    let (kept, parents) = (Buffer::from_slice(device, kept)?, Buffer::from_slice(device, parents)?);
    adam.densify(&[Rows::Keep(&kept), Rows::Spawn(&parents), Rows::Spawn(&parents)])?;

    let mut children = download(adam)?.split_off(kept.len());
    for (index, child) in children.iter_mut().enumerate() {
        render::halve(child, if index < parents.len() { 1.0 } else { -1.0 });
    }
    adam.weights(SCENE)?.slice(kept.len() * WIDTH..)?.write(children.as_flattened())?;
    Ok(splats.len() - rows.len())
}

pub fn run(device: &Device, args: &Args) -> Result<()> {
    let target = match &args.picture {
        Some(path) => {
            let is_out = std::fs::canonicalize(&args.out)
                .is_ok_and(|out| std::fs::canonicalize(path).is_ok_and(|path| path == out));
            ensure!(!is_out, "the result would overwrite {}; give another --out", path.display());
            Picture::open(path).with_context(|| path.display().to_string())?
        }
        None => Picture::landscape(),
    };
    let start = scatter(&target);
    let scene = Attribute::owned(SCENE, WIDTH, Layout::RowMajor, start.as_flattened());
    let mut adam = PackedAdam::new(device, &settings(&target), start.len(), [scene])?;

    let bar = crate::progress(STEPS)?;
    for step in 1..=STEPS {
        let pass = render::backward(&download(&adam)?, &target);
        adam.set_lr(
            POSITION..POSITION + 2,
            0.5 * 0.05f64.powf(f64::from(step) / f64::from(STEPS)),
        )?;
        let (grad, visible) = (
            Buffer::from_slice(device, pass.grads.as_flattened())?,
            Buffer::from_slice(device, &pass.errors)?,
        );
        // A splat that covers no pixel sits on no error, so it counts as unseen.
        adam.step([&grad], Some(&visible))?;
        if step % 50 == 0 {
            let pruned =
                if step <= 2 * STEPS / 3 { densify(&mut adam, device, &pass.errors)? } else { 0 };
            let (psnr, rows) = (pass.psnr, adam.rows());
            bar.suspend(|| {
                println!("step {step:>3}  PSNR {psnr:.1} dB  pruned {pruned:>2}  splats {rows}")
            });
        }
        bar.inc(1);
    }
    bar.finish_and_clear();

    let fit = render::forward(&download(&adam)?, &target);
    target.save_beside(&fit, &args.out).with_context(|| args.out.display().to_string())?;
    let (psnr, first) = (fit.psnr(&target), render::forward(&start, &target).psnr(&target));
    println!("wrote {}\nPSNR {psnr:.1} dB", args.out.display());
    let floor = if args.picture.is_some() { first } else { 30.0 };
    ensure!(psnr >= floor, "the fit is below {floor:.1} dB");
    Ok(())
}
