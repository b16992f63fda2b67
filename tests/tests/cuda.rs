//! The conformance suite on the backend `cuda`.

fn main() -> std::process::ExitCode {
    cubestep_tests::suite::test_backend("cuda")
}
