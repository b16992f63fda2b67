//! The conformance suite on the backend `rocm`.

fn main() -> std::process::ExitCode {
    cubestep_tests::suite::test_backend("rocm")
}
