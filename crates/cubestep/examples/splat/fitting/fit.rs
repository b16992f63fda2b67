//! A fit in progress. It never blocks, so it runs in a browser too.

use anyhow::{Context, Result, ensure};
use cubestep::packed::{Attribute, Column, Layout, Rows, Settings};
use cubestep::{Buffer, Checkpoint, Device, LoadOptions, PackedAdam, SaveOptions};

use super::picture::Picture;
use super::render::{ANGLE, COLOUR, LOG_SCALE, MAX_SPLATS, POSITION, Renderer, Splat, WIDTH};

/// The steps over which the positions' learning rate decays.
pub const STEPS: u32 = 600;
const FIRST_SPLATS: usize = 100;
const SCENE: &str = "splats";
/// The item of a checkpoint's metadata that holds the target.
const TARGET: &str = "picture";

/// Gaussians that are being fitted to a picture.
pub struct Fit {
    device: Device,
    adam: PackedAdam,
    renderer: Renderer,
    target: Picture,
}

/// Lengths are in pixels.
fn settings(target: &Picture) -> Settings {
    let side = target.width.max(target.height) as f64;
    let column = Column::new();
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

/// One half of `splat`: the half on this `side` of its longer axis, 1 or -1.
fn half(mut splat: Splat, side: f32) -> Splat {
    let (sin, cos) = splat[ANGLE].sin_cos();
    let (a, b) = (splat[LOG_SCALE].exp(), splat[LOG_SCALE + 1].exp());
    let (axis, dx, dy) = if a >= b { (0, a * cos, a * sin) } else { (1, -b * sin, b * cos) };
    // The two halves have the parent's mass and variance.
    splat[POSITION] += side * 0.7 * dx;
    splat[POSITION + 1] += side * 0.7 * dy;
    splat[LOG_SCALE + axis] += 0.7f32.ln();
    splat[COLOUR..].iter_mut().for_each(|channel| *channel *= 0.5 / 0.7);
    splat
}

impl Fit {
    /// A hundred grey splats, scattered over `target`.
    pub fn new(device: &Device, target: Picture) -> Result<Self> {
        let start = scatter(&target);
        let scene = Attribute::owned(SCENE, WIDTH, Layout::RowMajor, start.as_flattened());
        let adam = PackedAdam::new(device, &settings(&target), start.len(), [scene])?;
        Ok(Self { device: device.clone(), adam, renderer: Renderer::new(device, &target)?, target })
    }

    /// A checkpoint with the splats, their state and the target.
    pub async fn to_bytes(&self) -> Result<Vec<u8>> {
        let target = serde_json::to_string(&(self.target.width, self.target.to_rgba()))?;
        Ok(self.adam.to_bytes_async(&SaveOptions::new().metadata(TARGET, target)).await?)
    }

    /// The reverse of [`to_bytes`](Self::to_bytes).
    pub async fn from_bytes(device: &Device, bytes: &[u8]) -> Result<Self> {
        let mut checkpoint = Checkpoint::from_bytes(bytes)?;
        let target =
            checkpoint.metadata().get(TARGET).context("the checkpoint holds no picture")?;
        let (width, rgba): (usize, Vec<u8>) = serde_json::from_str(target)?;
        let mut fit = Self::new(device, Picture::from_rgba(width, &rgba)?)?;
        fit.adam.restore_async(&mut checkpoint, &LoadOptions::new()).await?;
        ensure!(fit.splats() <= MAX_SPLATS, "the checkpoint has more than {MAX_SPLATS} splats");
        Ok(fit)
    }

    /// The picture that is fitted.
    pub fn target(&self) -> &Picture {
        &self.target
    }

    /// The number of splats.
    pub fn splats(&self) -> usize {
        self.adam.rows()
    }

    /// The number of steps taken.
    pub fn steps(&self) -> u32 {
        self.adam.step_count()
    }

    /// Takes a step. It waits for the device only if it goes on to prune and split.
    pub async fn step(&mut self) -> Result<()> {
        let (grads, errors) = self.renderer.backward(self.adam.weights(SCENE)?)?;
        let progress = f64::from(self.steps().min(STEPS - 1) + 1) / f64::from(STEPS);
        self.adam.set_lr(POSITION..POSITION + 2, 0.5 * 0.05f64.powf(progress))?;
        // A splat that covers no pixel sits on no error, so it counts as unseen.
        self.adam.step([&grads], Some(&errors))?;
        if self.steps().is_multiple_of(50) && self.steps() <= 2 * STEPS / 3 {
            self.densify(&errors.read_async().await?).await?;
        }
        Ok(())
    }

    /// Drops the faint splats, and splits those that sit on the most error in two.
    async fn densify(&mut self, errors: &[f32]) -> Result<()> {
        let weights = self.adam.weights(SCENE)?.read_async::<f32>().await?;
        let splats: &[Splat] = weights.as_chunks().0;
        let is_seen =
            |row: &u32| splats[*row as usize][COLOUR..].iter().any(|channel| channel.abs() > 0.02);
        let mut rows: Vec<u32> = (0..splats.len() as u32).filter(is_seen).collect();
        rows.sort_by(|&a, &b| errors[b as usize].total_cmp(&errors[a as usize]));
        let (parents, kept) = rows.split_at((rows.len() / 2).min(MAX_SPLATS - rows.len()));
        let halves = |side| parents.iter().flat_map(move |&row| half(splats[row as usize], side));
        let children: Vec<_> = halves(1.0).chain(halves(-1.0)).collect();

        let kept = Buffer::from_slice(&self.device, kept)?;
        self.adam
            .densify_assuming_in_range(&[Rows::Keep(&kept), Rows::Zeros(2 * parents.len())])?;
        Ok(self.adam.weights(SCENE)?.slice(kept.len() * WIDTH..)?.write(&children)?)
    }

    /// What the splats look like now.
    pub async fn picture(&self) -> Result<Picture> {
        let pixels = self.renderer.forward(self.adam.weights(SCENE)?)?.read_async::<f32>().await?;
        Ok(Picture { pixels: pixels.as_chunks().0.into(), ..self.target })
    }
}
