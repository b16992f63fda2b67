//! `cargo xtask suite`, `vectors` and `programs`.

fn main() -> std::process::ExitCode {
    cubestep_tests::commands::main()
}
