//! Serves the files of `crates/web/site`, and a WebAssembly module with its bindings, on 127.0.0.1.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use tiny_http::{Header, Request, Response, Server};
use walkdir::WalkDir;
use wasm_bindgen_cli_support::Bindgen;

pub struct Site {
    pub server: Server,
    /// Each file by its URL's path. A request can reach no other file.
    files: HashMap<String, PathBuf>,
}

/// The folder with the bindings of `module`, which are made again if the module is newer.
fn bindings(module: &Path) -> Result<PathBuf> {
    let folder = module.with_extension("bound");
    let stamp = module.with_extension("stamp");
    let modified = |path: &Path| fs::metadata(path).and_then(|file| file.modified()).ok();
    if modified(&stamp).is_none() || modified(&stamp) < modified(module) {
        Bindgen::new()
            .input_path(module)
            .web(true)?
            .omit_default_module_path(false)
            .generate(&folder)?;
        fs::write(stamp, "")?;
    }
    Ok(folder)
}

pub fn header(name: &str, value: &str) -> Header {
    Header::from_bytes(name, value).expect("the headers are ASCII")
}

impl Site {
    /// With a `port` of 0, the system picks a free port.
    pub fn open(module: &Path, port: u16) -> Result<Self> {
        let pages = Path::new(env!("CARGO_MANIFEST_DIR")).join("site");
        let mut files = HashMap::from([("/".into(), pages.join("index.html"))]);
        for (start, folder) in [("/", pages), ("/wasm/", bindings(module)?)] {
            for entry in WalkDir::new(&folder)
                .into_iter()
                .filter(|entry| !entry.as_ref().is_ok_and(|entry| entry.path().is_dir()))
            {
                let path = entry?.into_path();
                let name = path.strip_prefix(&folder)?.to_string_lossy().replace('\\', "/");
                files.insert(format!("{start}{name}"), path);
            }
        }
        let server = Server::http(("127.0.0.1", port)).map_err(|error| anyhow!(error));
        Ok(Self { server: server.with_context(|| format!("port {port} cannot be used"))?, files })
    }

    pub fn url(&self) -> String {
        format!("http://{}/", self.server.server_addr())
    }

    /// Answers with a file, or with 404.
    pub fn serve(&self, request: Request) -> Result<()> {
        let Some(path) = self.files.get(request.url().split('?').next().unwrap_or_default()) else {
            return Ok(request.respond(Response::empty(404))?);
        };
        let kind = match path.extension().and_then(|end| end.to_str()) {
            Some("html") => "text/html",
            Some("css") => "text/css",
            Some("wasm") => "application/wasm",
            _ => "text/javascript",
        };
        Ok(request.respond(
            Response::from_file(fs::File::open(path)?).with_header(header("Content-Type", kind)),
        )?)
    }
}
