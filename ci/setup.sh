#!/usr/bin/env bash
# Installs what the tests, checks and benchmarks need on Debian or Ubuntu, beside a Rust toolchain.
# Run it as root or with sudo at hand. It changes nothing when everything is there.
# Arguments are further packages, for a step that runs only by name.
set -euo pipefail

# shellcheck source=ci/packages.sh
. "$(dirname "$0")/packages.sh"
packages=("${test_packages[@]}" "${other_packages[@]}" "$@")

if ! command -v apt-get >/dev/null; then
    echo "no apt-get here; install your system's counterparts of: ${packages[*]}" >&2
    exit 1
fi

mapfile -t missing < <(not_installed "${packages[@]}")
if ((${#missing[@]} > 0)); then
    install_with "$( ((EUID == 0)) && echo env || echo sudo)" "${missing[@]}"
fi

cargo fmt --version >/dev/null 2>&1 || rustup component add rustfmt
cargo clippy --version >/dev/null 2>&1 || rustup component add clippy
