//! Seeded input.

use std::cell::Cell;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

/// `len` numbers in [-1, 1].
pub fn uniform(seed: u64, len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.f32() * 2.0 - 1.0).collect()
}

/// The squares of [`uniform`], as a second moment is.
pub fn squares(seed: u64, len: usize) -> Vec<f32> {
    uniform(seed, len).iter().map(|x| x * x).collect()
}

/// `len` numbers whose magnitude is in [1, 2].
pub fn divisors(seed: u64, len: usize) -> Vec<f32> {
    uniform(seed, len).iter().map(|x| x + x.signum()).collect()
}

/// Lengths, most of them near the edge of a vector, a row or a tile.
pub(crate) fn lengths() -> impl Strategy<Value = usize> {
    let near = |edge: usize| edge - 5..edge + 5;
    prop_oneof![0..40usize, near(1024), near(4096), near(8192), 40..20_000usize, near(70_000)]
}

/// `N` offsets into buffers, which agree modulo any vector width half of the time.
pub(crate) fn offsets<const N: usize>() -> impl Strategy<Value = [usize; N]> {
    let agreeing = (0..16usize, prop::array::uniform(0..3usize))
        .prop_map(|(shift, steps): (_, [usize; N])| steps.map(|step| shift + 16 * step));
    prop_oneof![agreeing, prop::array::uniform(0..40usize)]
}

/// Runs `property` on `cases` values of `strategy`, the same ones every time.
///
/// proptest turns a panic into an error. This makes it a panic again, which `suite --compile` fails on.
pub(crate) fn for_all<S: Strategy>(
    cases: u32,
    strategy: S,
    property: impl Fn(S::Value) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let config =
        Config { cases, failure_persistence: None, max_shrink_iters: 64, ..Config::default() };
    let rng = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let unfinished = Cell::new(0);
    let outcome = TestRunner::new_with_rng(config, rng).run(&strategy, |value| {
        unfinished.update(|count| count + 1);
        let outcome = property(value);
        unfinished.update(|count| count - 1);
        outcome.map_err(|error| TestCaseError::fail(format!("{error:#}")))
    });
    match outcome {
        Err(error) if unfinished.get() > 0 => panic!("{error}"),
        outcome => outcome.map_err(|error| anyhow::anyhow!("{error}")),
    }
}
