# Builds what a release consists of, and keeps it with the run. It publishes nothing.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: wheels
            task: wheels --check
          - name: c-sdk
            task: c-sdk
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: ci/setup.sh
      - uses: mamba-org/setup-micromamba@v2
      - run: cargo fetch --locked
      - run: cargo xtask ${{ matrix.task }} --out "$RUNNER_TEMP/out"
      # An artifact keeps neither links nor modes, and the SDK's library needs them.
      - run: tar --create --file ${{ matrix.name }}.tar --directory "$RUNNER_TEMP/out" .
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: ${{ matrix.name }}.tar
          if-no-files-found: error
