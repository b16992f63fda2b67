//! The conformance suite on the backend `metal`.

fn main() -> std::process::ExitCode {
    cubestep_tests::suite::test_backend("metal")
}
