//! A sum of anisotropic Gaussians, and the gradient of its squared error.

use super::picture::Picture;

/// The columns of a splat.
pub const POSITION: usize = 0;
pub const LOG_SCALE: usize = 2;
pub const ANGLE: usize = 4;
pub const COLOUR: usize = 5;
pub const WIDTH: usize = 8;

pub type Splat = [f32; WIDTH];

/// Standard deviations beyond which a splat is cut off.
const REACH: f32 = 3.3;

/// A splat's axes.
struct Frame {
    sin: f32,
    cos: f32,
    scales: [f32; 2],
}

impl Frame {
    fn of(splat: &Splat) -> Self {
        let (sin, cos) = splat[ANGLE].sin_cos();
        Self { sin, cos, scales: [splat[LOG_SCALE].exp(), splat[LOG_SCALE + 1].exp()] }
    }
}

/// Calls `visit` for each pixel that `splat` covers, with its index, its place along the splat's two
/// axes in standard deviations, and its weight.
fn cover(splat: &Splat, canvas: &Picture, mut visit: impl FnMut(usize, f32, f32, f32)) {
    let Frame { sin, cos, scales: [a, b] } = Frame::of(splat);
    let span = |centre: f32, extent: f32, size: usize| {
        (centre - REACH * extent).ceil() as usize
            ..size.min((centre + REACH * extent + 1.0) as usize)
    };
    for y in span(splat[POSITION + 1], (a * sin).hypot(b * cos), canvas.height) {
        for x in span(splat[POSITION], (a * cos).hypot(b * sin), canvas.width) {
            let (dx, dy) = (x as f32 - splat[POSITION], y as f32 - splat[POSITION + 1]);
            let (u, v) = ((dx * cos + dy * sin) / a, (dy * cos - dx * sin) / b);
            if u * u + v * v < REACH * REACH {
                visit(y * canvas.width + x, u, v, (-0.5 * (u * u + v * v)).exp());
            }
        }
    }
}

/// The splats, on a black canvas as large as `like`.
pub fn forward(splats: &[Splat], like: &Picture) -> Picture {
    let mut pixels = vec![[0.0; 3]; like.pixels.len()];
    for splat in splats {
        cover(splat, like, |pixel, _, _, weight| {
            pixels[pixel]
                .iter_mut()
                .zip(&splat[COLOUR..])
                .for_each(|(sum, colour)| *sum += weight * colour);
        });
    }
    Picture { pixels, ..*like }
}

pub struct Pass {
    pub psnr: f32,
    pub grads: Vec<Splat>,
    /// The squared error under each splat.
    pub errors: Vec<f32>,
}

pub fn backward(splats: &[Splat], target: &Picture) -> Pass {
    let (fit, share) = (forward(splats, target), 2.0 / target.pixels.len() as f32);
    let of_splat = |splat: &Splat| {
        let (Frame { sin, cos, scales: [a, b] }, mut grad, mut error) =
            (Frame::of(splat), [0.0; WIDTH], 0.0);
        cover(splat, target, |pixel, u, v, weight| {
            // The loss's slope along the logarithm of the weight.
            let mut slope = 0.0;
            for channel in 0..3 {
                let residual = fit.pixels[pixel][channel] - target.pixels[pixel][channel];
                grad[COLOUR + channel] += share * residual * weight;
                slope += share * residual * weight * splat[COLOUR + channel];
                error += weight * residual * residual;
            }
            grad[POSITION] += slope * (u * cos / a - v * sin / b);
            grad[POSITION + 1] += slope * (u * sin / a + v * cos / b);
            grad[LOG_SCALE] += slope * u * u;
            grad[LOG_SCALE + 1] += slope * v * v;
            grad[ANGLE] += slope * u * v * (a / b - b / a);
        });
        (grad, error)
    };
    let (grads, errors) = splats.iter().map(of_splat).unzip();
    Pass { psnr: fit.psnr(target), grads, errors }
}

/// Turns a clone into one half of its parent: the half on this `side` of its longer axis, 1 or -1.
pub fn halve(splat: &mut Splat, side: f32) {
    let Frame { sin, cos, scales: [a, b] } = Frame::of(splat);
    let (axis, dx, dy) = if a >= b { (0, a * cos, a * sin) } else { (1, -b * sin, b * cos) };
    // The two halves have the parent's mass and variance.
    splat[POSITION] += side * 0.7 * dx;
    splat[POSITION + 1] += side * 0.7 * dy;
    splat[LOG_SCALE + axis] += 0.7f32.ln();
    splat[COLOUR..].iter_mut().for_each(|channel| *channel *= 0.5 / 0.7);
}
