//! Fits 2D Gaussians to a picture with packed Adam. `fitting/fit.rs` has the training step. This
//! file reads and writes the picture files.

#[allow(dead_code, reason = "the page of `cargo xtask web` also saves and resumes a fit")]
mod fitting;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use cubestep::cubecl::future::block_on;
use cubestep::{Backend, Device};
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Rgb, RgbImage};
use indicatif::ProgressBar;

use fitting::{Fit, Picture, STEPS};

/// Fit 2D Gaussians to a picture, splitting and pruning on the way
#[derive(Parser)]
struct Args {
    /// The default is the best backend that this build has
    #[arg(long)]
    backend: Option<Backend>,
    /// A PNG or JPEG to fit, in place of the built-in picture
    #[arg(long, value_name = "FILE")]
    picture: Option<PathBuf>,
    /// Where to write the target and the fit, side by side, as a PNG
    #[arg(long, value_name = "FILE", default_value = "splat.png")]
    out: PathBuf,
}

/// The file's picture, upright and shrunk to fit.
fn open(path: &Path) -> Result<Picture> {
    const SIDE: u32 = Picture::MAX_SIDE as u32;
    let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
    image::Limits::default().reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    if image.width().max(image.height()) > SIDE {
        image = image.thumbnail(SIDE, SIDE);
    }
    image.apply_orientation(orientation);
    Picture::from_rgba(image.width() as usize, &image.to_rgba8())
}

/// Writes two pictures of one size, at twice that size.
fn save_side_by_side(left: &Picture, right: &Picture, path: &Path) -> Result<()> {
    const GAP: usize = 4;
    let image =
        RgbImage::from_fn(2 * (2 * left.width + GAP) as u32, 2 * left.height as u32, |x, y| {
            let x = x as usize / 2;
            let row = y as usize / 2 * left.width;
            let colour = match x.checked_sub(left.width + GAP) {
                Some(x) => right.pixels[row + x],
                None if x < left.width => left.pixels[row + x],
                None => [1.0; 3],
            };
            Rgb(colour.map(|channel| (255.0 * channel).round() as u8))
        });
    Ok(image.save_with_format(path, ImageFormat::Png)?)
}

pub(crate) fn main() -> Result<()> {
    let args = Args::parse();
    let target = match &args.picture {
        Some(path) => {
            let is_out = std::fs::canonicalize(&args.out)
                .is_ok_and(|out| std::fs::canonicalize(path).is_ok_and(|path| path == out));
            ensure!(!is_out, "the result would overwrite {}; give another --out", path.display());
            open(path).with_context(|| path.display().to_string())?
        }
        None => Picture::landscape(),
    };
    let device = args.backend.map_or_else(Device::best, Device::open)?;
    let mut fit = Fit::new(&device, target)?;
    let psnr = |fit: &Fit| block_on(fit.picture()).map(|picture| picture.psnr(fit.target()));
    let first = psnr(&fit)?;
    let bar = ProgressBar::new(STEPS.into());
    for step in 1..=STEPS {
        block_on(fit.step())?;
        if step % 50 == 49 {
            let psnr = psnr(&fit)?;
            let splats = fit.splats();
            bar.suspend(|| println!("step {step:>3}  PSNR {psnr:.1} dB  splats {splats}"));
        }
        bar.inc(1);
    }
    bar.finish_and_clear();

    let picture = block_on(fit.picture())?;
    save_side_by_side(fit.target(), &picture, &args.out)
        .with_context(|| args.out.display().to_string())?;
    let psnr = picture.psnr(fit.target());
    println!("wrote {}\nPSNR {psnr:.1} dB", args.out.display());
    let floor = if args.picture.is_some() { first } else { 30.0 };
    ensure!(psnr >= floor, "the fit is below {floor:.1} dB");
    Ok(())
}
