name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  matrix:
    runs-on: ubuntu-24.04
    outputs:
      steps: ${{ steps.list.outputs.steps }}
    steps:
      - uses: actions/checkout@v4
      - run: cargo fetch --locked
      - id: list
        run: |
          steps=$(cargo xtask matrix)
          echo "steps=$steps" >> "$GITHUB_OUTPUT"

  step:
    name: ${{ matrix.step }}
    needs: matrix
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        step: ${{ fromJSON(needs.matrix.outputs.steps) }}
    steps:
      - uses: actions/checkout@v4
      - run: ci/setup.sh
      - uses: mamba-org/setup-micromamba@v2
        if: contains(fromJSON('["aarch64", "api", "cuda-stub", "other-systems", "wheel", "workflows"]'), matrix.step)
      # Ubuntu keeps user namespaces from ordinary users, and the container tests need them.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - uses: Swatinem/rust-cache@v2
        with:
          key: ${{ matrix.step }}
      # The tests of other users need root, and a skip would fail the step.
      - run: sudo --preserve-env env "PATH=$PATH" cargo xtask ci ${{ matrix.step }}

  asan:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: ci/setup.sh
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: sudo --preserve-env env "PATH=$PATH" cargo xtask asan
