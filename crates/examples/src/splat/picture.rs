//! Pictures: the built-in one, the user's, and the result.

use std::path::Path;

use anyhow::Result;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Rgb, RgbImage};

/// The longer side of what is fitted, at most. The renderer runs on one thread of the host.
const SIDE: u32 = 192;

/// Red, green and blue in [0, 1], row by row.
pub struct Picture {
    pub width: usize,
    pub height: usize,
    pub pixels: Vec<[f32; 3]>,
}

fn mix(from: [f32; 3], to: [f32; 3], share: f32) -> [f32; 3] {
    std::array::from_fn(|channel| {
        from[channel] + (to[channel] - from[channel]) * share.clamp(0.0, 1.0)
    })
}

impl Picture {
    /// A sunset over hills and a lake, with a sailing boat.
    pub fn landscape() -> Self {
        let (width, height) = (SIDE as usize, SIDE as usize * 3 / 4);
        let land = |x: f32, y: f32| {
            let mut colour = mix([0.16, 0.25, 0.55], [1.0, 0.68, 0.4], y / 85.0);
            colour = mix(colour, [1.0, 0.95, 0.7], 16.0 - (x - 128.0).hypot(y - 52.0));
            colour = mix(
                colour,
                [0.42, 0.3, 0.48],
                y - 68.0 - 11.0 * (x / 17.0).sin() - 4.0 * (x / 7.0).cos(),
            );
            mix(colour, [0.12, 0.27, 0.26], y - 84.0 - 7.0 * (x / 26.0 + 2.0).sin())
        };
        let paint = |x: f32, y: f32| {
            let lake = mix(
                land(x + 2.0 * (y / 2.0).sin(), 96.0 - 1.3 * (y - 96.0)),
                [0.1, 0.25, 0.45],
                0.35,
            );
            let colour = mix(land(x, y), lake, y - 96.0);
            let sail = (x - 48.0).min(120.0 - y).min(0.5 * (y - 86.0) - 0.9 * (x - 48.0));
            let hull = (y - 122.0).min(129.0 - y).min(19.0 - (x - 54.0).abs() - (y - 122.0));
            mix(mix(colour, [0.98, 0.96, 0.92], sail), [0.7, 0.15, 0.12], hull)
        };
        let pixels =
            (0..width * height).map(|pixel| paint((pixel % width) as f32, (pixel / width) as f32));
        Self { width, height, pixels: pixels.collect() }
    }

    /// The file's picture, upright, on white, and shrunk to fit.
    pub fn open(path: &Path) -> Result<Self> {
        let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
        image::Limits::default().reserve(decoder.total_bytes())?;
        let orientation = decoder.orientation()?;
        let mut image = DynamicImage::from_decoder(decoder)?;
        if image.width().max(image.height()) > SIDE {
            image = image.thumbnail(SIDE, SIDE);
        }
        image.apply_orientation(orientation);
        let pixels = image
            .to_rgba32f()
            .pixels()
            .map(|pixel| mix([1.0; 3], [pixel[0], pixel[1], pixel[2]], pixel[3]))
            .collect();
        Ok(Self { width: image.width() as usize, height: image.height() as usize, pixels })
    }

    /// The peak signal-to-noise ratio against `other`, in decibels.
    pub fn psnr(&self, other: &Self) -> f32 {
        let (ours, theirs) = (self.pixels.as_flattened(), other.pixels.as_flattened());
        -10.0
            * (ours.iter().zip(theirs).map(|(a, b)| (a - b) * (a - b)).sum::<f32>()
                / ours.len() as f32)
                .log10()
    }

    /// Writes this picture and `right`, which is as large, at twice their size.
    pub fn save_beside(&self, right: &Self, path: &Path) -> Result<()> {
        const GAP: usize = 4;
        let image =
            RgbImage::from_fn(2 * (2 * self.width + GAP) as u32, 2 * self.height as u32, |x, y| {
                let (x, row) = (x as usize / 2, y as usize / 2 * self.width);
                let colour = match x.checked_sub(self.width + GAP) {
                    Some(x) => right.pixels[row + x],
                    None if x < self.width => self.pixels[row + x],
                    None => [1.0; 3],
                };
                Rgb(colour.map(|channel| (255.0 * channel).round() as u8))
            });
        Ok(image.save_with_format(path, ImageFormat::Png)?)
    }
}
