//! Pictures: the built-in one, and any other from its bytes.

use anyhow::{Result, ensure};

/// A picture that is small enough to fit.
pub struct Picture {
    /// In pixels.
    pub width: usize,
    /// In pixels.
    pub height: usize,
    /// Red, green and blue, row by row, from 0 to 1.
    pub pixels: Vec<[f32; 3]>,
}

fn mix(from: [f32; 3], to: [f32; 3], share: f32) -> [f32; 3] {
    std::array::from_fn(|channel| {
        from[channel] + (to[channel] - from[channel]) * share.clamp(0.0, 1.0)
    })
}

impl Picture {
    /// The longest side, in pixels. A software GPU fits such a picture in about a minute.
    pub const MAX_SIDE: usize = 192;

    /// A sunset over hills and a lake, with a sailing boat.
    pub fn landscape() -> Self {
        let width = Self::MAX_SIDE;
        let height = Self::MAX_SIDE * 3 / 4;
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
        Self { width, height, pixels: pixels.collect() }.in_8_bits()
    }

    /// The picture with these bytes of red, green, blue and opacity, on white.
    pub fn from_rgba(width: usize, rgba: &[u8]) -> Result<Self> {
        let height = (rgba.len() / 4).checked_div(width).unwrap_or(0);
        let sides = 1..=Self::MAX_SIDE;
        let fits =
            sides.contains(&width) && sides.contains(&height) && rgba.len() == 4 * width * height;
        ensure!(
            fits,
            "a picture must have whole rows, and sides of 1 to {} pixels",
            Self::MAX_SIDE
        );
        let on_white = |pixel: &[u8; 4]| {
            let [red, green, blue, opacity] = pixel.map(|byte| f32::from(byte) / 255.0);
            mix([1.0; 3], [red, green, blue], opacity)
        };
        Ok(Self { width, height, pixels: rgba.as_chunks().0.iter().map(on_white).collect() }
            .in_8_bits())
    }

    /// The bytes that [`from_rgba`](Self::from_rgba) takes.
    pub fn to_rgba(&self) -> Vec<u8> {
        let bytes = |&[red, green, blue]: &[f32; 3]| {
            [red, green, blue, 1.0].map(|x| (255.0 * x).round() as u8)
        };
        self.pixels.iter().flat_map(bytes).collect()
    }

    /// A checkpoint holds its target in 8 bits, so only such a target resumes with the same bits.
    fn in_8_bits(mut self) -> Self {
        self.pixels.as_flattened_mut().iter_mut().for_each(|x| *x = (255.0 * *x).round() / 255.0);
        self
    }

    /// The mean squared difference from `other`.
    pub fn loss(&self, other: &Self) -> f32 {
        let ours = self.pixels.as_flattened();
        let theirs = other.pixels.as_flattened();
        ours.iter().zip(theirs).map(|(a, b)| (a - b) * (a - b)).sum::<f32>() / ours.len() as f32
    }

    /// The peak signal-to-noise ratio against `other`, in decibels.
    pub fn psnr(&self, other: &Self) -> f32 {
        -10.0 * self.loss(other).log10()
    }
}
