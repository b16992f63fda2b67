//! Fits 2D Gaussians to a picture. A renderer on the device gives the gradients, and packed Adam steps, splits
//! and prunes.

mod fit;
mod picture;
mod render;

pub use fit::{Fit, STEPS};
pub use picture::Picture;
