#!/usr/bin/env bash
# Builds `first` (the first release) or `current` (this working tree) in target/first-release: its
# Python package, and the first release's Rust programs on its crates.
set -euo pipefail

first_commit=2a0a31f
cd "$(dirname "$0")/../../.."
tree=target/first-release/${1:?usage: $0 first | current}
programs=$tree/crates/tensorlend-programs

rm -rf "$tree"/{crates,python}
mkdir -p "$programs/src/bin"
if [[ $1 == first ]]; then
    git archive $first_commit
else
    git ls-files -z --cached --others --exclude-standard | tar -c --null --ignore-failed-read -T -
fi | tar -x -C "$tree"

for example in storage-channel/examples/python_peer storage-gds/examples/round_trip \
    tensorlend/examples/{tokio,tutorial}; do
    git show "$first_commit:crates/$example.rs" >"$programs/src/bin/${example##*/}.rs"
done
git show $first_commit:README.md | sed -n '/^```rust/,/^```$/{/^```/!p}' >"$programs/src/bin/readme.rs"
cp python/tests/first_release/peer.rs "$programs/src/bin"
cat >"$programs/Cargo.toml" <<END
[package]
name = "tensorlend-programs"
edition = "2024"

[dependencies]
bytemuck = "1"
tokio = { version = "1.55", features = ["macros", "net", "rt", "time"] }
$(printf '%s.workspace = true\n' storage-{channel,core,cuda,gds} tensorlend)
END

# The two trees have crates of the same names and versions, so each needs its own target folder.
cd "$tree"
cargo build --quiet --target-dir target -p tensorlend-python -p tensorlend-programs
cp target/debug/libtensorlend_native.so python/tensorlend/_native.abi3.so
