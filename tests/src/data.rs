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

/// The shapes of ResNet-50's parameters, as PyTorch has them.
pub fn resnet50_shapes() -> Vec<Vec<usize>> {
    let mut shapes = Vec::new();
    // Each convolution has a batch norm after it.
    let mut convolution = |outputs: usize, inputs: usize, side: usize| {
        shapes.extend([vec![outputs, inputs, side, side], vec![outputs], vec![outputs]]);
    };
    convolution(64, 3, 7);
    let mut inputs = 64;
    for (width, blocks) in [(64, 3), (128, 4), (256, 6), (512, 3)] {
        convolution(4 * width, inputs, 1);
        for _ in 0..blocks {
            convolution(width, inputs, 1);
            convolution(width, width, 3);
            convolution(4 * width, width, 1);
            inputs = 4 * width;
        }
    }
    shapes.extend([vec![1000, inputs], vec![1000]]);
    shapes
}
