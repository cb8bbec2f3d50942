# shellcheck shell=bash
# What the scripts share. Sourcing it moves to the project's root.
# shellcheck disable=SC2034 # the scripts that source this file use its variables

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
root=$PWD
target=${CARGO_TARGET_DIR:-$root/target}
PATH=$PATH:$HOME/.cargo/bin:/usr/sbin:/sbin

build_packages=(gcc make libc6-dev libibverbs-dev ibverbs-providers)
guest_packages=(qemu-system-x86 busybox-static cpio kmod iproute2 xz-utils)
test_packages=(librdmacm-dev ibverbs-utils rdmacm-utils procps)
# The features that the tests run with. Of the others, rdma-sys and bindgen need libclang, and dlopen
# passes by tests/interpose. QPAIR_FEATURES adds to the list.
features=cli,cm,efa,serde,tokio,tonic,tracing${QPAIR_FEATURES:+,$QPAIR_FEATURES}
cards=(mlx5 mlx5-ib efa)
kernel_6_1=linux-image-amd64
kernel_6_12=linux-image-6.12-amd64

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Installs those of the Debian packages that are missing.
need_packages() {
    local known package missing=()
    if ! command -v dpkg-query >/dev/null; then
        echo "Not a Debian system; assuming that the equivalents of these are installed: $*" >&2
        return
    fi
    known=$(dpkg-query -W -f '${db:Status-Status}:${Package}:\n' "$@" 2>/dev/null || true)
    for package; do
        [[ $'\n'$known = *$'\n'"installed:$package:"* ]] || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    echo "Installing missing packages: ${missing[*]}" >&2
    as_root apt-get -qq update >&2
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq install --no-install-recommends "${missing[@]}" >/dev/null
}

need_cargo() {
    command -v cargo >/dev/null && return
    echo "cargo was not found. Install Rust 1.85 or newer: https://rustup.rs" >&2
    exit 2
}

need_card() {
    local card
    for card in "${cards[@]}"; do [ "$card" != "$1" ] || return 0; done
    echo "There is no simulated card named \"$1\". The cards are: ${cards[*]}" >&2
    exit 2
}

# Naming a kernel asks for the guest, whatever the machine has.
use_own_device() {
    [ -z "${KERNEL_PKG:-}" ] && compgen -G '/sys/class/infiniband_verbs/uverbs*' >/dev/null
}

# Prints the path of one test binary, building it first. Arguments go to `cargo test`.
test_binary() {
    cargo test --no-run --message-format json-render-diagnostics "$@" |
        sed -n '/"profile":{[^}]*"test":true/s/.*"executable":"\([^"]*\)".*/\1/p'
}

# Prints the directory of a version of conda-forge's rdma-core, installing it first.
conda_rdma_core() {
    local prefix=${XDG_CACHE_HOME:-$HOME/.cache}/qpair/rdma-core-$1
    if [ ! -e "$prefix/lib/libibverbs.so.1" ]; then
        command -v micromamba >/dev/null || {
            echo "rdma-core $1 comes from conda-forge: install micromamba first." >&2
            return 2
        }
        micromamba create -q -y -p "$prefix" -c conda-forge "rdma-core=$1" >&2
    fi
    echo "$prefix/lib"
}

new_rdma_core() {
    conda_rdma_core 65
}

# Prints the directory of the oldest Rust that Cargo.toml claims, installing it first. It has the
# library for aarch64 too.
oldest_rust() {
    local version prefix
    version=$(sed -n 's/^rust-version = "\(.*\)"/\1.0/p' Cargo.toml)
    prefix=${XDG_CACHE_HOME:-$HOME/.cache}/qpair/rust-$version
    if [ ! -e "$prefix/lib/rustlib/aarch64-unknown-linux-gnu" ]; then
        command -v micromamba >/dev/null || {
            echo "Rust $version comes from conda-forge: install micromamba first." >&2
            return 2
        }
        # The system's C compiler does the linking, so conda-forge's is left out.
        micromamba create -q -y -p "$prefix" -c conda-forge --no-deps "rust=$version" \
            "rust-std-"{"$(uname -m)",aarch64}"-unknown-linux-gnu=$version" >&2 || return
    fi
    echo "$prefix"
}
