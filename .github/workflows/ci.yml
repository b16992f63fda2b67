name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # The CPU, wgpu on lavapipe, every GPU's compiler, and the linters.
  cpu-and-wgpu:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --component clippy,rustfmt && rustup default 1.95
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/cubestep
            ~/.cargo/registry
            ~/.local/share/tracel
          key: linux-${{ hashFiles('Cargo.lock') }}
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  fresh-project:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - run: rustup toolchain install stable && rustup default stable
      - run: .ci/fresh-project

  metal:
    runs-on: macos-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 && rustup default 1.95
      - run: brew install mpich
      - run: cargo xtask test --all --backend metal

  # The rest need a self-hosted runner with the job's label, and are off until the repository
  # variable that they name is "true". Pull requests never reach those machines.
  cuda:
    if: vars.CUDA_RUNNER == 'true' && github.event_name == 'push'
    runs-on: [self-hosted, cuda]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: cargo xtask test --all --backend cuda

  vulkan:
    if: vars.CUDA_RUNNER == 'true' && github.event_name == 'push'
    runs-on: [self-hosted, cuda]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: cargo xtask test --all --backend vulkan

  rocm:
    if: vars.ROCM_RUNNER == 'true' && github.event_name == 'push'
    runs-on: [self-hosted, rocm]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: cargo xtask test --all --backend rocm
