# The Debian and Ubuntu packages that the project uses. Other scripts read this file.
# shellcheck shell=bash disable=SC2034

# What `cargo xtask test` needs beside Rust and its C linker.
test_packages=(
    libvulkan1 mesa-vulkan-drivers vulkan-validationlayers # Vulkan without a GPU
    iproute2                                               # two hosts in network namespaces
    g++ pkg-config cmake make                              # programs on the C SDK
    python3-venv                                           # the Python package's tests
)

# What the checks and the benchmarks need too.
other_packages=(
    gcc libc6-dev                                         # linking, and the C example plug-in
    gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user # Jetson's processor
    git                                                   # installing from a URL, and listing sources
    strace                                                # counting system calls
)

apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o Acquire::Retries=3 -o DPkg::Lock::Timeout=300)

# Prints those of the given packages that are not installed.
not_installed() {
    local package states
    for package; do
        states=$(dpkg-query --show --showformat '${db:Status-Status}\n' "$package" 2>/dev/null || true)
        grep -qx installed <<<"$states" || echo "$package"
    done
}

# Installs packages. The first argument is `sudo`, or `env` for root.
install_with() {
    # One unreachable source need not stop us: the install fails if it mattered.
    "$1" "${apt[@]}" update || true
    "$1" "${apt[@]}" install --yes --no-install-recommends "${@:2}"
}
