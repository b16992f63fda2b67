//! The conformance suite on the backend `vulkan`.

fn main() -> std::process::ExitCode {
    cubestep_tests::suite::test_backend("vulkan")
}
