//! The memory of a run, known beforehand.

use anyhow::{Context, Result};
use cubestep::{
    Adafactor, AdamW, Backend, Buffer, DType, Device, MomentType, Muon, Options, Parameter,
    Precision, Recipe, Rounding,
};

use crate::compare::{expect, refused};
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    a_recipe_foretells_the_footprint_within_two_percent,
    a_forecast_refuses_what_a_run_would,
];

const SHAPES: [(&str, &[usize]); 5] = [
    ("embedding", &[1001, 96]),
    ("block.weight", &[96, 384]),
    ("block.bias", &[96]),
    ("experts", &[4, 96, 200]),
    ("head", &[1001, 96]),
];

fn model(dtype: DType) -> [Parameter<'static>; 5] {
    SHAPES.map(|(name, shape)| {
        Parameter::zeros(name, shape.iter().product()).shape(shape).dtype(dtype)
    })
}

fn a_recipe_foretells_the_footprint_within_two_percent(device: &Device) -> Result<()> {
    let is_cpu = device.client().properties().hardware.num_cpu_cores.is_some();
    let backend = device.backend().unwrap_or(if is_cpu { Backend::Cpu } else { Backend::Cuda });
    let adamw = |precision| Recipe::new(AdamW::new()).options(Options::new().precision(precision));
    let least = Precision::new().moments(MomentType::Block8).rounding(Rounding::Split8);
    // Elsewhere the forecast cannot know whether the card has matrix instructions.
    let muon = Muon::new().matrix_instructions(backend == Backend::Cuda);
    let mut recipes = vec![
        (DType::F32, adamw(Precision::new())),
        (DType::Bf16, adamw(least).average_all(0.9)),
        (DType::F16, Recipe::new(Adafactor::new())),
        (DType::Bf16, adamw(Precision::new()).muon(muon, "head").stacks("experts")),
    ];
    if !cfg!(target_family = "wasm") {
        recipes.push((DType::Bf16, adamw(least).precision_by("e*", Precision::new().on_host())));
    }
    for (index, (dtype, recipe)) in recipes.into_iter().enumerate() {
        let want = recipe.footprint(backend, model(dtype))?;
        let mut optimizer = recipe.init(device, model(dtype))?;
        // A step makes its plan, and one with no gradients compiles no kernel.
        optimizer.step([None::<&Buffer>; 5])?;
        let got = optimizer.footprint();
        for (got, want) in
            [(got.total(), want.total()), (got.host, want.host), (got.state, want.state)]
        {
            expect(50 * got.abs_diff(want) <= got, || format!("{got} bytes, not {want}"))
                .with_context(|| format!("recipe {index}"))?;
        }
    }
    Ok(())
}

fn a_forecast_refuses_what_a_run_would(_: &Device) -> Result<()> {
    let recipe = Recipe::new(AdamW::new());
    refused(
        recipe.clone().no_decay("nothing").footprint(Backend::Cuda, model(DType::F32)),
        "takes none",
    )?;
    let split =
        recipe.options(Options::new().precision(Precision::new().rounding(Rounding::Split)));
    refused(split.footprint(Backend::Cuda, model(DType::F16)), "split master")
}
