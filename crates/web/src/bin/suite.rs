//! The tests that `site/suite.js` runs.

fn main() {
    #[cfg(target_family = "wasm")]
    console_error_panic_hook::set_once();
}

#[cfg(target_family = "wasm")]
#[allow(deprecated, reason = "wasm-bindgen marks promise integration as experimental")]
mod exports {
    use cubestep_tests::browser;
    use wasm_bindgen::prelude::*;

    /// Does a job of the host's, and returns the answer.
    #[wasm_bindgen(jspi)]
    pub fn run(job: String, input: Vec<u8>) -> Result<String, JsError> {
        let answer = match &*job {
            "list" => serde_json::to_string(&browser::tests()).map_err(Into::into),
            "vector" => browser::run_vector(&input).map(|()| String::new()),
            _ => browser::run_test(&String::from_utf8_lossy(&input)).map(|()| String::new()),
        };
        answer.map_err(|error| JsError::new(&format!("{error:#}")))
    }

    /// Whether the page must be loaded again before the next job.
    #[wasm_bindgen(jspi, js_name = isSpoiled)]
    pub fn is_spoiled() -> bool {
        browser::is_spoiled()
    }
}
