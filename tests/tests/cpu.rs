//! The conformance suite on the backend `cpu`.

fn main() -> std::process::ExitCode {
    cubestep_tests::suite::test_backend("cpu")
}
