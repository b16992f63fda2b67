//! `cargo bench`. `src/lib.rs` lists the workloads.

fn main() -> anyhow::Result<()> {
    cubestep_bench::main()
}
