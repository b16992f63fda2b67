//! The conformance suite on the backend `metal-on-cpu`.

fn main() -> std::process::ExitCode {
    cubestep_tests::suite::test_backend("metal-on-cpu")
}
