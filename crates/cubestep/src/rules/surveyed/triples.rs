//! The triples `(a, b, c)` of Muon's iteration. A step turns each singular value `x` into
//! `a * x + b * x^3 + c * x^5`.

pub(super) type Triple = (f64, f64, f64);

/// The first five steps of Polar Express (Amsel et al., arXiv 2505.16932).
const POLAR_EXPRESS: [Triple; 5] = [
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
];

/// How much too large a step in f16 may leave a singular value.
const ROUNDING: f64 = 1.0 / 256.0;

/// The square of a larger singular value overflows f16, as the kernels store it.
const LARGEST_IN_F16: f64 = 7.9;

/// Polar Express with its paper's safety factor: each step first divides `x` by 1.01.
pub(super) fn polar_express() -> Vec<Triple> {
    let safe = |(a, b, c): Triple| (a / 1.01, b / 1.01f64.powi(3), c / 1.01f64.powi(5));
    POLAR_EXPRESS.map(safe).into()
}

/// The largest singular value after a step, if none was above `limit` before it.
fn largest_after((a, b, c): Triple, limit: f64) -> f64 {
    // The slope is zero where `a + 3 * b * x^2 + 5 * c * x^4` is.
    let root = (9.0 * b * b - 20.0 * a * c).sqrt();
    let turns = [-root, root].map(|root| (2.0 * a / (root - 3.0 * b)).sqrt());
    let candidates = turns.into_iter().filter(|&x| x < limit).chain([limit]);
    candidates.map(|x| (a * x + b * x.powi(3) + c * x.powi(5)).abs()).fold(0.0, f64::max)
}

/// Whether the iteration stays near its exact bound when each step is rounded to f16. A schedule that
/// is tuned with no margin does not: a value just past a polynomial's range grows without limit.
pub(super) fn survives_f16(triples: impl IntoIterator<Item = Triple>) -> bool {
    let mut exact = 1.0;
    let mut rounded = 1.0;
    for triple in triples {
        exact = largest_after(triple, exact);
        rounded = largest_after(triple, rounded * (1.0 + ROUNDING));
        if rounded > LARGEST_IN_F16 {
            return false;
        }
    }
    rounded <= 1.1 * exact
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_schedule_with_no_margin_is_kept_from_f16() {
        let speedrun = [
            (4.0848, -6.8946, 2.9270),
            (3.9505, -6.3029, 2.6377),
            (3.7418, -5.5913, 2.3037),
            (2.8769, -3.1427, 1.2046),
            (2.8366, -3.0525, 1.2012),
        ];
        assert!(survives_f16(speedrun) && survives_f16(polar_express()));
        for usual in [(3.4445, -4.775, 2.0315), (1.875, -1.25, 0.375), (1.5, -0.5, 0.0)] {
            assert!([0, 1, 5, 99].into_iter().all(|steps| survives_f16(vec![usual; steps])));
        }
        assert!(!survives_f16(POLAR_EXPRESS));
        assert!(!survives_f16([(2.0, 0.0, 0.0); 5]));
    }
}
