//! The conformance suite on the backend `foreign-cuda`.

fn main() -> std::process::ExitCode {
    cubestep_tests::suite::test_backend("foreign-cuda")
}
