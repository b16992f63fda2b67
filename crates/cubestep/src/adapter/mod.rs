//! What an adapter for a training framework needs, beyond the calls that users make.
//!
//! An *adapter* does only what is particular to its framework: it lists the model's tensors, lends their
//! memory, and scales the loss. A [`Recipe`](crate::Recipe) decides all else, so the same recipe trains in the same
//! way in every framework. The traits here add calls to cubestep's own types, and are not meant for other types.
//!
//! 1. Hold a `Recipe` in your config, and give the config the recipe's calls with [`recipe_methods!`].
//! 2. Describe each tensor as a [`ModelTensor`](crate::ModelTensor), and [`resolve`](crate::Recipe::resolve) the recipe.
//! 3. Make an empty optimizer [`with_recipe`](OptimizerExt::with_recipe), and add each tensor with what it was
//!    [`assigned`](ParameterExt::assigned).
//! 4. At each step, lend the weights and the gradients as [`Buffer`](crate::Buffer)s. The crate `cubestep-foreign`
//!    makes those from memory that CubeCL did not allocate.
//!
//! ```
//! use cubestep::adapter::{OptimizerExt, ParameterExt};
//! use cubestep::{Buffer, Device, ModelTensor, Optimizer, Parameter, Recipe, Sgd};
//!
//! let device = Device::best()?;
//! let recipe = Recipe::new(Sgd::new().lr(0.5)).scale_lr("bias", 0.5);
//! let assignments = recipe.resolve(&[ModelTensor::new("gain", &[1]), ModelTensor::new("bias", &[1])])?;
//!
//! let mut optimizer = Optimizer::with_recipe(&device, &recipe)?;
//! optimizer.add([
//!     Parameter::lent("gain", 1).shape(&[1]).assigned(&assignments[0]),
//!     Parameter::lent("bias", 1).shape(&[1]).assigned(&assignments[1]),
//! ])?;
//!
//! // These stand for the framework's own memory.
//! let one = || Buffer::from_slice(&device, &[1.0f32]);
//! let (gain, bias, grad) = (one()?, one()?, one()?);
//! optimizer.step_lent([Some((&gain, &grad)), Some((&bias, &grad))])?;
//! assert_eq!((gain.read::<f32>()?, bias.read::<f32>()?), (vec![0.5], vec![0.75]));
//! # Ok::<(), cubestep::Error>(())
//! ```

mod loading;
mod memory;
mod model;
mod state;
mod stepping;

pub use loading::{CheckpointExt, LoadOptionsExt};
pub use memory::DeviceExt;
pub use model::{ParameterExt, RecipeExt, SelectorExt, TensorSettings};
pub use state::StateExt;
pub use stepping::OptimizerExt;

pub use crate::optimizer::{CapturedStep, MAX_TENSORS, StoredArray};
pub use crate::recipe::Layer;
#[doc(inline)]
pub use crate::recipe_methods;
#[cfg(target_family = "wasm")]
pub use crate::runtime::set_executor;
pub use crate::runtime::{DisjointRanges, ForeignMemory, locked};

/// What an adapter's users need of this crate, for the adapter to export with `pub use prelude::*`.
pub mod prelude {
    pub use crate::checkpoint::{LoadOptions, SaveOptions};
    pub use crate::optimizer::{Overview, Report, Summary};
    pub use crate::recipe::{DynamicScale, LossScale, Options, Recipe, Schedule};
    pub use crate::rules::list::all::*;
    pub use crate::rules::{
        AdjustLr, AnyRule, Average, MomentType, OutputAxis, Precision, Rounding,
    };
}
