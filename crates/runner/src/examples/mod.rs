//! Examples. Each uses only cubestep's public API, and checks its own result.

mod continue_torch;
mod resume;

use anyhow::Result;
use cubestep::Device;

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub enum Example {
    /// Stop training, resume from a checkpoint, and get the same bits
    Resume,
    /// Take one step from a checkpoint that was converted from PyTorch
    ContinueTorch(continue_torch::Args),
}

impl Example {
    pub fn run(self, device: &Device) -> Result<()> {
        match self {
            Self::Resume => resume::run(device),
            Self::ContinueTorch(args) => continue_torch::run(device, &args),
        }
    }
}
