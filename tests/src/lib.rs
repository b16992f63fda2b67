//! cubestep's conformance suite: one set of cases for every backend, against f64 oracles.
//!
//! A case is a function of a [`cubestep::Device`], listed in its file's `CASES`. That is all it takes
//! to run it on each backend, and to compile its kernels for the backends that are not present.

// The cases of `cubestep-foreign` are compiled both here and in that crate.
extern crate self as cubestep_tests;

pub mod backend;
#[cfg(target_family = "wasm")]
pub mod browser;
mod cases;
pub mod commands;
pub mod compare;
pub mod data;
pub mod examples;
pub mod foreign;
pub mod halves;
pub mod harness;
pub mod offline;
pub mod oracle;
pub mod programs;
pub mod ranks;
pub mod rocm_on_cpu;
pub mod suite;
pub mod table;
pub mod vectors;

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../docs/browser.md")]
struct BrowserPage;

#[cfg(doctest)]
#[doc = include_str!("../../docs/checkpoints.md")]
struct CheckpointsPage;

#[cfg(all(doctest, feature = "foreign-cpu"))]
#[doc = include_str!("../../docs/foreign.md")]
struct ForeignPage;

#[cfg(doctest)]
#[doc = include_str!("../../docs/guide.md")]
struct GuidePage;

#[cfg(doctest)]
#[doc = include_str!("../../docs/optimizer.md")]
struct OptimizerPage;

#[cfg(doctest)]
#[doc = include_str!("../../docs/own-kernels.md")]
struct OwnKernelsPage;

#[cfg(doctest)]
#[doc = include_str!("../../docs/precision.md")]
struct PrecisionPage;

#[cfg(doctest)]
#[doc = include_str!("../../docs/recipes.md")]
struct RecipesPage;

#[cfg(doctest)]
#[doc = include_str!("../../docs/rules.md")]
struct RulesPage;

#[cfg(doctest)]
#[doc = include_str!("../../docs/muon.md")]
struct MuonPage;

#[cfg(doctest)]
#[doc = include_str!("../../docs/memory.md")]
struct MemoryPage;
