#!/usr/bin/env bash
# Runs a command with the system packages that the tests need. `cargo xtask test` starts here.
#
#     ci/with-packages.sh COMMAND...
#
# Root installs the missing packages. Any other user gets them unpacked into tensorlend's cache, where
# only COMMAND finds them. If that fails, COMMAND still runs, and the tests that lack something skip.
set -euo pipefail
shopt -s nullglob

# shellcheck source=ci/packages.sh
. "$(dirname "$0")/packages.sh"
root=${XDG_CACHE_HOME:-$HOME/.cache}/tensorlend/system
export TENSORLEND_TEST_UNPACKED=$root

# Makes the packages in the working directory work there, and not only at the root.
relocate() {
    local link folder manifest
    while read -r link; do
        ln -sfn "/$(realpath --canonicalize-missing --relative-to=. "$link")" "$link"
    done < <(find . -xtype l -not -lname '/*')
    if [[ -e usr/bin/g++ ]]; then
        ln -s g++ usr/bin/c++
        # g++ looks beside itself for the headers and libraries of gcc.
        for folder in /usr/lib*/gcc; do cp -rsn "$folder" ".${folder%/*}/"; done
    fi
    for manifest in usr/share/vulkan/*/*.json; do
        sed -i 's,\("library_path" *: *"\)/.*/,\1,' "$manifest"
    done
}

# Unpacks the given packages, and those of their dependencies that are not installed, into $root.
unpack() (
    exec 9>"$root.lock"
    flock 9
    [[ $(cat "$root/packages.txt" 2>/dev/null) != "$*" ]] || exit 0
    echo "unpacking into $root: $*"
    work=$root.new
    trap 'rm -rf "$work"' EXIT
    mkdir -p "$work"/{lists/partial,archives/partial,root/usr/bin}
    # With folders of its own, apt needs no privilege, and the machine's lists may be stale or empty.
    apt+=(-o Dir::State::Lists="$work/lists" -o Dir::Cache="$work" -o Debug::NoLocking=true)
    "${apt[@]}" update || true
    "${apt[@]}" install --yes --no-install-recommends --download-only "$@" || exit
    for archive in "$work"/archives/*.deb; do
        # A newer C library would not match the machine's loader.
        [[ $archive == */libc6_* ]] || dpkg-deb --extract "$archive" "$work/root" || exit
    done
    (cd "$work/root" && relocate)
    echo "$*" >"$work/root/packages.txt"
    rm -rf "$root" && mv "$work/root" "$root"
)

give_up() {
    echo "the tests that need these will be skipped, until they are installed: ${missing[*]}" >&2
}

command -v apt-get >/dev/null || exec "$@"
mapfile -t missing < <(not_installed "${test_packages[@]}")
((${#missing[@]} > 0)) || exec "$@"

if ((EUID == 0)); then
    echo "installing: ${missing[*]}"
    install_with env "${missing[@]}" || give_up
    exec "$@"
fi

# python3-venv works only where it is installed, so xtask takes pip from its wheel instead.
read -ra wanted <<<"${missing[*]/python3-venv/python3 python3-pip-whl}"
mkdir -p "${root%/*}"
unpack "${wanted[@]}" || give_up
for folder in "$root"/{usr/,}{bin,sbin}; do PATH+=:$folder; done
for folder in "$root"/{usr/,}lib/*-linux-gnu; do
    export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder
done
# The Vulkan loader looks there for drivers and layers.
export XDG_DATA_DIRS=${XDG_DATA_DIRS:-/usr/local/share:/usr/share}:$root/usr/share
exec "$@"
