//! Checkpoints: listing them, and the options for saving and loading them.
//!
//! [`Optimizer`](crate::Optimizer) and [`PackedAdam`](crate::PackedAdam) save and load through the same code, which
//! is in this module.
//!
//! ```
//! use cubestep::{AdamW, Checkpoint, Device, LoadOptions, Optimizer, Options, Parameter, SaveOptions};
//! # fn main() -> cubestep::Result<()> {
//! let device = Device::best()?;
//! let mut pretrained = Optimizer::new(&device, AdamW::new(), Options::new())?;
//! pretrained.add([Parameter::owned("body", &[1.0; 6]).shape(&[2, 3])])?;
//! let bytes = pretrained.to_bytes(&SaveOptions::new().compact().metadata("epoch", "3"))?;
//!
//! // Listing needs no device.
//! let mut checkpoint = Checkpoint::from_bytes(&bytes)?;
//! assert_eq!(checkpoint.tensors()[0].shape, Some(vec![2, 3]));
//! assert_eq!(checkpoint.metadata()["epoch"], "3");
//!
//! // Fine-tune with a new head, a new prefix and the program's own learning rate.
//! let mut tuned = Optimizer::new(&device, AdamW::new().lr(1e-5), Options::new())?;
//! tuned.add([Parameter::zeros("model.body", 6), Parameter::zeros("head", 2)])?;
//! let options = LoadOptions::new().keep_settings().allow_missing().rename(|name| format!("model.{name}"));
//! assert_eq!(tuned.restore(&mut checkpoint, &options)?.missing, ["head"]);
//! assert_eq!(tuned.read("model.body", "weights", ..)?, [1.0; 6]);
//! # Ok(()) }
//! ```

mod arrays;
mod file;
mod folder;
mod format;
mod load;
mod open;
mod options;
mod replace;
mod save;
mod shares;
mod unfinished;

pub(crate) use arrays::Arrays;
pub(crate) use format::{ClockRecord, GroupRecord, LossScaleRecord};
pub(crate) use load::LoadPlan;
pub use open::{Checkpoint, GroupInfo, TensorInfo};
pub use options::{LoadOptions, Loaded, SaveOptions};
pub(crate) use save::Snapshot;
pub use shares::ShareSet;
pub(crate) use unfinished::UnfinishedLoads;
