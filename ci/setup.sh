#!/usr/bin/env bash
# Installs what the tests, checks and benchmarks need on Debian or Ubuntu, beside a Rust toolchain.
# Run it as root or with sudo at hand. It changes nothing when everything is there.
# Arguments are further packages, for a step that runs only by name.
set -euo pipefail

packages=(
    gcc libc6-dev                                          # linking, and the C example plug-in
    gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user  # Jetson's processor
    libvulkan1 mesa-vulkan-drivers vulkan-validationlayers # Vulkan without a GPU
    iproute2                                               # two hosts in network namespaces
    g++ pkg-config cmake make                              # programs on the C SDK
    python3-venv                                           # the Python package's tests
    strace                                                 # counting system calls
    "$@"
)

as_root() {
    if [ "$(id -u)" -eq 0 ]; then "$@"; else sudo "$@"; fi
}

if ! command -v apt-get >/dev/null; then
    echo "no apt-get here; install your system's counterparts of: ${packages[*]}" >&2
    exit 1
fi

missing=()
for package in "${packages[@]}"; do
    states=$(dpkg-query --show --showformat '${db:Status-Status}\n' "$package" 2>/dev/null || true)
    grep -qx installed <<<"$states" || missing+=("$package")
done
if [ ${#missing[@]} -gt 0 ]; then
    apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o Acquire::Retries=3 -o DPkg::Lock::Timeout=300)
    # One unreachable source need not stop us: the install fails if it mattered.
    as_root "${apt[@]}" update || true
    as_root "${apt[@]}" install --yes --no-install-recommends "${missing[@]}"
fi

cargo fmt --version >/dev/null 2>&1 || rustup component add rustfmt
cargo clippy --version >/dev/null 2>&1 || rustup component add clippy
