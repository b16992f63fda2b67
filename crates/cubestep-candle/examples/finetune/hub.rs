//! Finds a model's folder, and first downloads a model that is named on the Hugging Face hub.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use ureq::Agent;
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};

use crate::config::Config;
use crate::source::{COMPANIONS, CONFIG, INDEX, Source, TOKENIZER, WEIGHTS};

const TIMEOUT: Duration = Duration::from_secs(60);

/// `model` is a folder, or else a name on the hub. A name needs the network only the first time.
pub fn find(model: &str) -> Result<Source> {
    if Path::new(model).is_dir() {
        let folder = std::path::absolute(model)?;
        return Ok(Source { name: folder.display().to_string(), folder });
    }
    ensure!(
        is_name(model) && !Path::new(model).exists(),
        "the model {model:?} is neither a folder nor a name such as OWNER/MODEL"
    );
    let cache =
        dirs::cache_dir().context("there is no folder for caches; give --model a folder")?;
    let folder = cache.join("cubestep/models").join(model.replace('/', "+"));
    if !folder.exists() {
        download(model, &folder).with_context(|| format!("cannot download the model {model:?}"))?;
    }
    Ok(Source { name: model.into(), folder })
}

fn is_name(model: &str) -> bool {
    let is_part = |part: &str| {
        let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
        !part.is_empty() && !part.starts_with('.') && part.chars().all(is_allowed)
    };
    model.split_once('/').is_some_and(|(owner, name)| is_part(owner) && is_part(name))
}

/// Fills `folder`, which gets that name only when it is whole.
fn download(model: &str, folder: &Path) -> Result<()> {
    let partial = Source { name: model.into(), folder: folder.with_added_extension("partial") };
    fs::create_dir_all(folder.parent().context("the cache has no folder")?)?;
    let lock = File::create(folder.with_added_extension("lock"))?;
    lock.lock()?;
    if folder.exists() {
        // Another process has downloaded the model meanwhile.
        return Ok(());
    }
    if partial.folder.exists() {
        fs::remove_dir_all(&partial.folder)?;
    }
    fs::create_dir(&partial.folder)?;

    let hub = Hub::new(&partial);
    ensure!(hub.fetch(CONFIG)?, "there is no such folder, and the hub has no such model");
    // A model of another type is refused before its weights are fetched.
    Config::read(&partial.path(CONFIG))?;
    ensure!(hub.fetch(TOKENIZER)?, "the model has no {TOKENIZER}");
    for file in COMPANIONS {
        hub.fetch(file)?;
    }
    if !hub.fetch(WEIGHTS)? {
        ensure!(hub.fetch(INDEX)?, "the model has no weights in safetensors");
        for file in partial.weight_files()? {
            ensure!(hub.fetch(&file)?, "the model has no {file:?}");
        }
    }
    Ok(fs::rename(&partial.folder, folder)?)
}

struct Hub<'a> {
    agent: Agent,
    target: &'a Source,
}

impl<'a> Hub<'a> {
    fn new(target: &'a Source) -> Self {
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            // The hub sends large files from other hosts, which must not get the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(TIMEOUT))
            .timeout_recv_response(Some(TIMEOUT));
        Self { agent: config.build().into(), target }
    }

    /// Downloads a file, and returns whether the model has that file.
    fn fetch(&self, file: &str) -> Result<bool> {
        let setting = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let endpoint = setting("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let endpoint = endpoint.trim_end_matches('/');
        let mut request =
            self.agent.get(format!("{endpoint}/{}/resolve/main/{file}", self.target.name));
        if let Some(token) = setting("HF_TOKEN") {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let body = match request.call() {
            Ok(response) => response.into_body(),
            Err(ureq::Error::StatusCode(404)) => return Ok(false),
            Err(ureq::Error::StatusCode(401 | 403)) => {
                bail!("the hub refuses it; check the name, and for a gated model set HF_TOKEN")
            }
            Err(error) => bail!(
                "the hub cannot be reached ({error}); check the network, or give --model a folder"
            ),
        };
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}")?;
        let bar = ProgressBar::new(body.content_length().unwrap_or(0)).with_style(style);
        bar.set_message(format!("{file:?}"));
        let mut out = File::create(self.target.path(file))?;
        io::copy(&mut bar.wrap_read(body.into_reader()), &mut out)?;
        out.sync_all()?;
        Ok(true)
    }
}
