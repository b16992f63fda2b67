//! A sum of anisotropic Gaussians on a black canvas, and the gradient of its squared error, both on the device.
//!
//! A *tile* is a square of pixels. Each tile lists the splats that reach it, each pixel sums its tile's splats, and each
//! splat sums its gradient over its own pixels. So no two units write one number, and every run gives the same bits.

use cubestep::cubecl::{self, prelude::*};
use cubestep::custom::{Input, Launch, Output};
use cubestep::{Buffer, Device, Result};

use super::picture::Picture;

/// The columns of a splat.
pub const POSITION: usize = 0;
pub const LOG_SCALE: usize = 2;
pub const ANGLE: usize = 4;
pub const COLOUR: usize = 5;
pub const WIDTH: usize = 8;

pub type Splat = [f32; WIDTH];

pub const MAX_SPLATS: usize = 1500;

/// Standard deviations beyond which a splat is cut off.
const REACH: f32 = 3.3;
/// The side of a tile, in pixels.
const TILE: usize = 8;
/// A tile's list has its length, and then room for every splat.
const LIST: usize = 1 + MAX_SPLATS;

/// The numbers of a splat's *frame*: the matrix from pixels to standard deviations along its axes, and then the pixels
/// that it reaches, as left, right, top and bottom.
const FRAME: usize = 8;
const BOX: usize = 4;

#[cube(launch)]
fn frame(frames: &mut Output<f32>, splats: &Input<f32>, width: f32, height: f32) {
    let splat = ABSOLUTE_POS * WIDTH;
    let at = ABSOLUTE_POS * FRAME;
    let (x, y) = (splats.read(splat + POSITION), splats.read(splat + POSITION + 1));
    let (a, b) = (splats.read(splat + LOG_SCALE).exp(), splats.read(splat + LOG_SCALE + 1).exp());
    let sin = splats.read(splat + ANGLE).sin();
    let cos = splats.read(splat + ANGLE).cos();
    let across = REACH * (a * a * cos * cos + b * b * sin * sin).sqrt();
    let down = REACH * (a * a * sin * sin + b * b * cos * cos).sqrt();
    frames.write(at, cos / a);
    frames.write(at + 1, sin / a);
    frames.write(at + 2, -sin / b);
    frames.write(at + 3, cos / b);
    frames.write(at + BOX, clamp((x - across).ceil(), 0.0f32, width));
    frames.write(at + BOX + 1, clamp((x + across).floor() + 1.0, 0.0f32, width));
    frames.write(at + BOX + 2, clamp((y - down).ceil(), 0.0f32, height));
    frames.write(at + BOX + 3, clamp((y + down).floor() + 1.0, 0.0f32, height));
}

/// Side number `side` of the pixels that a splat reaches.
#[cube]
fn edge(frames: &Input<f32>, splat: usize, side: usize) -> usize {
    frames.read(splat * FRAME + BOX + side) as usize
}

#[cube(launch)]
fn list(lists: &mut Output<u32>, frames: &Input<f32>, tiles_across: usize) {
    let left = ABSOLUTE_POS % tiles_across * TILE;
    let top = ABSOLUTE_POS / tiles_across * TILE;
    let mut count = 0usize;
    for splat in 0..frames.count() / FRAME {
        let is_across =
            edge(frames, splat, 0usize) < left + TILE && edge(frames, splat, 1usize) > left;
        let is_down = edge(frames, splat, 2usize) < top + TILE && edge(frames, splat, 3usize) > top;
        if is_across && is_down {
            count += 1;
            lists.write(ABSOLUTE_POS * LIST + count, splat as u32);
        }
    }
    lists.write(ABSOLUTE_POS * LIST, count as u32);
}

/// A pixel's place along a splat's two axes, in standard deviations, and the splat's weight there.
#[cube]
fn sample(
    splats: &Input<f32>,
    frames: &Input<f32>,
    splat: usize,
    x: usize,
    y: usize,
) -> (f32, f32, f32) {
    let dx = x as f32 - splats.read(splat * WIDTH + POSITION);
    let dy = y as f32 - splats.read(splat * WIDTH + POSITION + 1);
    let u = dx * frames.read(splat * FRAME) + dy * frames.read(splat * FRAME + 1);
    let v = dx * frames.read(splat * FRAME + 2) + dy * frames.read(splat * FRAME + 3);
    let distance = u * u + v * v;
    (u, v, select(distance < REACH * REACH, (-(distance * 0.5f32)).exp(), 0.0f32))
}

#[cube(launch)]
fn paint(
    fit: &mut Output<f32>,
    splats: &Input<f32>,
    frames: &Input<f32>,
    lists: &Input<u32>,
    width: usize,
) {
    let (x, y) = (ABSOLUTE_POS % width, ABSOLUTE_POS / width);
    let list = (y / TILE * width.div_ceil(TILE) + x / TILE) * LIST;
    let mut red = 0.0f32;
    let mut green = 0.0f32;
    let mut blue = 0.0f32;
    for item in 0..lists.read(list) as usize {
        let splat = lists.read(list + 1 + item) as usize;
        let (_u, _v, weight) = sample(splats, frames, splat, x, y);
        red += weight * splats.read(splat * WIDTH + COLOUR);
        green += weight * splats.read(splat * WIDTH + COLOUR + 1);
        blue += weight * splats.read(splat * WIDTH + COLOUR + 2);
    }
    fit.write(3 * ABSOLUTE_POS, red);
    fit.write(3 * ABSOLUTE_POS + 1, green);
    fit.write(3 * ABSOLUTE_POS + 2, blue);
}

#[cube(launch)]
fn differentiate(
    grads: &mut Output<f32>,
    errors: &mut Output<f32>,
    splats: &Input<f32>,
    frames: &Input<f32>,
    fit: &Input<f32>,
    target: &Input<f32>,
    width: usize,
) {
    let splat = ABSOLUTE_POS;
    let share = 6.0 / fit.count() as f32;
    let mut along = 0.0f32;
    let mut across = 0.0f32;
    let mut turn = 0.0f32;
    let mut error = 0.0f32;
    let mut grad = Array::<f32>::new(WIDTH);
    #[unroll]
    for column in 0..WIDTH {
        grad[column] = 0.0;
    }
    for y in edge(frames, splat, 2usize)..edge(frames, splat, 3usize) {
        for x in edge(frames, splat, 0usize)..edge(frames, splat, 1usize) {
            let (u, v, weight) = sample(splats, frames, splat, x, y);
            // The loss's slope along the logarithm of the weight.
            let mut slope = 0.0f32;
            #[unroll]
            for channel in 0..3usize {
                let pixel = 3 * (y * width + x) + channel;
                let residual = fit.read(pixel) - target.read(pixel);
                grad[COLOUR + channel] += residual * weight;
                slope += residual * weight * splats.read(splat * WIDTH + COLOUR + channel);
                error += weight * residual * residual;
            }
            along += slope * u;
            across += slope * v;
            turn += slope * u * v;
            grad[LOG_SCALE] += slope * u * u;
            grad[LOG_SCALE + 1] += slope * v * v;
        }
    }
    let at = splat * FRAME;
    let log_a = splats.read(splat * WIDTH + LOG_SCALE);
    let aspect = (log_a - splats.read(splat * WIDTH + LOG_SCALE + 1)).exp();
    grad[POSITION] = along * frames.read(at) + across * frames.read(at + 2);
    grad[POSITION + 1] = along * frames.read(at + 1) + across * frames.read(at + 3);
    grad[ANGLE] = turn * (aspect - 1.0 / aspect);
    #[unroll]
    for column in 0..WIDTH {
        grads.write(splat * WIDTH + column, share * grad[column]);
    }
    errors.write(splat, error);
}

/// The buffers in which one picture is fitted. They have room for [`MAX_SPLATS`] splats.
pub struct Renderer {
    width: usize,
    height: usize,
    target: Buffer,
    fit: Buffer,
    frames: Buffer,
    lists: Buffer,
    grads: Buffer,
    errors: Buffer,
}

impl Renderer {
    pub fn new(device: &Device, target: &Picture) -> Result<Self> {
        let tiles = target.width.div_ceil(TILE) * target.height.div_ceil(TILE);
        Ok(Self {
            width: target.width,
            height: target.height,
            target: Buffer::from_slice(device, target.pixels.as_flattened())?,
            fit: Buffer::zeros(device, 3 * target.pixels.len())?,
            frames: Buffer::zeros(device, MAX_SPLATS * FRAME)?,
            lists: Buffer::filled(device, tiles * LIST, 0u32)?,
            grads: Buffer::zeros(device, MAX_SPLATS * WIDTH)?,
            errors: Buffer::zeros(device, MAX_SPLATS)?,
        })
    }

    /// A launch with at least `count` units. The spare units read zeros and write nothing.
    fn launch(&self, name: &'static str, count: usize) -> Result<Launch> {
        let device = self.fit.device();
        let units = device.client().properties().hardware.max_units_per_cube.min(64) as usize;
        Launch::new(device, name, [count.div_ceil(units).max(1), 1, 1], [units, 1, 1])
    }

    /// Paints `splats`, and returns the buffer with each pixel's red, green and blue.
    pub fn forward(&self, splats: &Buffer) -> Result<&Buffer> {
        let rows = splats.len() / WIDTH;
        let width = self.width;
        let height = self.height;
        let frames = self.frames.slice(..rows * FRAME)?;

        let mut launch = self.launch("frame", rows)?;
        let out = output(&mut launch, &frames)?;
        let from = input(&mut launch, splats)?;
        launch.run(|on, cubes, units| {
            frame::launch(on, cubes, units, out, from, width as f32, height as f32)
        })?;

        let mut launch = self.launch("list", self.lists.len() / LIST)?;
        let out = launch.output("lists", &self.lists, self.lists.len())?;
        let from = input(&mut launch, &frames)?;
        launch.run(|on, cubes, units| {
            list::launch(on, cubes, units, out, from, width.div_ceil(TILE))
        })?;

        let mut launch = self.launch("paint", width * height)?;
        let out = output(&mut launch, &self.fit)?;
        let lists = launch.input("lists", &self.lists, self.lists.len())?;
        let splats = input(&mut launch, splats)?;
        let frames = input(&mut launch, &frames)?;
        launch.run(|on, cubes, units| {
            paint::launch(on, cubes, units, out, splats, frames, lists, width)
        })?;
        Ok(&self.fit)
    }

    /// The gradient of `splats`, and the squared error under each splat. The next call overwrites both.
    pub fn backward(&self, splats: &Buffer) -> Result<(Buffer, Buffer)> {
        let fit = self.forward(splats)?;
        let rows = splats.len() / WIDTH;
        let width = self.width;
        let grads = self.grads.slice(..splats.len())?;
        let errors = self.errors.slice(..rows)?;
        let mut launch = self.launch("differentiate", rows)?;
        let to_grads = output(&mut launch, &grads)?;
        let to_errors = output(&mut launch, &errors)?;
        let splats = input(&mut launch, splats)?;
        let frames = input(&mut launch, &self.frames.slice(..rows * FRAME)?)?;
        let fit = input(&mut launch, fit)?;
        let target = input(&mut launch, &self.target)?;
        launch.run(|on, cubes, units| {
            differentiate::launch(
                on, cubes, units, to_grads, to_errors, splats, frames, fit, target, width,
            );
        })?;
        Ok((grads, errors))
    }
}

fn input(launch: &mut Launch, buffer: &Buffer) -> Result<<Input<f32> as LaunchArg>::RuntimeArg> {
    launch.input("an input", buffer, buffer.len())
}

fn output(launch: &mut Launch, buffer: &Buffer) -> Result<<Output<f32> as LaunchArg>::RuntimeArg> {
    launch.output("an output", buffer, buffer.len())
}
