//! The few options that decide what to build. The program that is built parses all the others.

use std::ffi::OsString;

use anyhow::{Context, Result};

/// A command's arguments, after its name.
#[derive(Clone)]
pub struct Options(pub Vec<OsString>);

impl Options {
    pub fn has(&self, flag: &str) -> bool {
        self.0.iter().any(|arg| arg == flag)
    }

    /// Removes each `OPTION VALUE` and `OPTION=VALUE`, and returns the values.
    pub fn take(&mut self, option: &str) -> Result<Vec<String>> {
        let mut values = Vec::new();
        let mut args = std::mem::take(&mut self.0).into_iter();
        while let Some(arg) = args.next() {
            let text = arg.to_string_lossy();
            if text == option {
                let value = args.next().with_context(|| format!("{option} needs a value"))?;
                values.push(value.to_string_lossy().into());
            } else if let Some(value) = text.strip_prefix(&format!("{option}=")) {
                values.push(value.into());
            } else {
                self.0.push(arg);
            }
        }
        Ok(values)
    }

    /// The value of each `--backend`.
    pub fn backends(&self) -> Result<Vec<String>> {
        Ok(self.clone().take("--backend")?.iter().map(|name| name.to_lowercase()).collect())
    }

    /// Removes the first argument that is one of `names`, and returns it.
    pub fn take_one_of(&mut self, names: &[&'static str]) -> Option<&'static str> {
        let name_of = |arg: &OsString| names.iter().copied().find(|name| arg == name);
        let place = self.0.iter().position(|arg| name_of(arg).is_some())?;
        name_of(&self.0.remove(place))
    }
}
