//! The fit that `site/page.js` drives.

#[cfg(target_family = "wasm")]
#[path = "../../../cubestep/examples/splat/fitting/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the example's command uses the rest")]
mod fitting;

fn main() {
    #[cfg(target_family = "wasm")]
    console_error_panic_hook::set_once();
}

#[cfg(target_family = "wasm")]
mod exports {
    use cubestep::Device;
    use wasm_bindgen::prelude::*;

    use crate::fitting::{Fit, Picture};

    fn message(error: impl Into<anyhow::Error>) -> JsError {
        JsError::new(&format!("{:#}", error.into()))
    }

    /// The longest side of a picture.
    #[wasm_bindgen(js_name = maxSide)]
    pub fn max_side() -> usize {
        Picture::MAX_SIDE
    }

    /// A fit. JavaScript must await each call before it makes the next.
    #[wasm_bindgen]
    pub struct Trainer(Fit);

    /// The state of a fit, to be shown.
    #[wasm_bindgen(getter_with_clone)]
    pub struct Frame {
        pub width: usize,
        pub target: Vec<u8>,
        pub fit: Vec<u8>,
        pub loss: f32,
        pub splats: usize,
        pub steps: u32,
    }

    #[wasm_bindgen]
    impl Trainer {
        /// Starts on a picture, or with none on the built-in one.
        pub async fn start(width: usize, rgba: Option<Vec<u8>>) -> Result<Trainer, JsError> {
            let device = Device::best_async().await.map_err(message)?;
            let target = rgba
                .map_or_else(|| Ok(Picture::landscape()), |rgba| Picture::from_rgba(width, &rgba));
            target.and_then(|target| Fit::new(&device, target)).map(Self).map_err(message)
        }

        pub async fn resume(checkpoint: Vec<u8>) -> Result<Trainer, JsError> {
            let device = Device::best_async().await.map_err(message)?;
            Fit::from_bytes(&device, &checkpoint).await.map(Self).map_err(message)
        }

        pub async fn checkpoint(&self) -> Result<Vec<u8>, JsError> {
            self.0.to_bytes().await.map_err(message)
        }

        /// Takes some steps, and waits for their result.
        pub async fn advance(&mut self, steps: u32) -> Result<Frame, JsError> {
            for _ in 0..steps {
                self.0.step().await.map_err(message)?;
            }
            let fit = self.0.picture().await.map_err(message)?;
            let target = self.0.target();
            Ok(Frame {
                width: fit.width,
                target: target.to_rgba(),
                fit: fit.to_rgba(),
                loss: fit.loss(target),
                splats: self.0.splats(),
                steps: self.0.steps(),
            })
        }
    }
}
