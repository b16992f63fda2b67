//! The conformance suite on the backend `wgpu`.

fn main() -> std::process::ExitCode {
    cubestep_tests::suite::test_backend("wgpu")
}
