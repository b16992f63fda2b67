//! The conformance suite on the backend `foreign-cpu`.

fn main() -> std::process::ExitCode {
    cubestep_tests::suite::test_backend("foreign-cpu")
}
