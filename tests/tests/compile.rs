//! Compiles the suite's kernels for every kind of GPU, with no device.

fn main() -> std::process::ExitCode {
    cubestep_tests::suite::test_compilers()
}
