//! What needs no device.

use cubestep::adapter::{Layer, RecipeExt};
use cubestep::{Average, MatrixLayout, ModelTensor, Precision, Recipe};
use pyo3::prelude::*;
use serde::Deserialize;

use crate::error::Result;

/// How a tensor is held, beside its rule.
#[derive(Deserialize)]
pub(crate) struct Choices {
    pub precision: Precision,
    pub average: Option<Average>,
    #[serde(default)]
    pub layout: MatrixLayout,
}

/// Refuses JSON that is no [`Choices`].
#[pyfunction]
pub(crate) fn check_choices(choices: &str) -> Result {
    Ok(serde_json::from_str::<Choices>(choices).map(drop)?)
}

#[derive(Deserialize)]
struct Described {
    name: String,
    aliases: Vec<String>,
    shape: Vec<usize>,
    layer: Option<LayerKind>,
}

/// The layers whose parameters their names and shapes do not tell apart.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LayerKind {
    Embedding,
    Convolution,
    TransposedConvolution,
}

/// The settings that `recipe` gives each of `tensors`. All three are JSON.
#[pyfunction]
pub(crate) fn resolve(recipe: &str, tensors: &str) -> Result<String> {
    let recipe: Recipe = serde_json::from_str(recipe)?;
    let described: Vec<Described> = serde_json::from_str(tensors)?;
    let mut filters = MatrixLayout::default();
    filters.axes = Some(cubestep::Axes::Filters);
    let tensors = described.iter().map(|own| {
        let mut tensor = ModelTensor::new(&own.name, &own.shape);
        tensor.aliases = &own.aliases;
        tensor.layer = match own.layer {
            Some(LayerKind::Embedding) => Layer::Other,
            Some(LayerKind::TransposedConvolution) => Layer::TransposedFilters,
            Some(LayerKind::Convolution) | None => Layer::Unknown,
        };
        tensor.layout = (own.layer == Some(LayerKind::Convolution)).then_some(&filters);
        tensor
    });
    Ok(serde_json::to_string(&recipe.settings_of(&tensors.collect::<Vec<_>>())?)?)
}
