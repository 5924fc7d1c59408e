# shellcheck shell=bash
# shellcheck disable=SC2034  # the variables are for the scripts that source this one
# Sourced by the scripts here and the test scripts: installs the packages that are missing, and
# configures build folders. Sets $root, $build and $python.

root=$(cd "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/.." && pwd)
build=$root/build
# Daemons and network tools live here, and Debian leaves it off a user's PATH.
PATH=$PATH:/usr/sbin:/sbin

say() {
    printf '==> %s\n' "$*" >&2
}

die() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
    exit 1
}

# The comment at the top of the calling script is its help.
print_help() {
    sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
}

# Shows a command's output only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1) && return
    printf '%s\n' "$output" >&2
    die "failed: $*"
}

has_apt() {
    [[ -e /etc/debian_version ]] && command -v apt-get >/dev/null
}

# Debian's packages serve Debian's Python, which need not be the first on PATH.
if has_apt; then
    python=${PYTHON:-/usr/bin/python3}
else
    python=${PYTHON:-python3}
fi

# Each entry is a Debian package, then what shows on any system that its contents are there.
build_packages=(
    "gcc program ${CC:-cc}"
    "libc6-dev header stdio.h"
    "meson program meson"
    "ninja-build program ninja"
    "pkg-config program pkg-config"
    "python3 python import json"
)
mapfile -t -O "${#build_packages[@]}" build_packages \
    < <(sed '/^#/d; s/ / library /' "$root/launch/libraries.txt")
has_python_h='import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")'
pip_packages=("python3-dev python $has_python_h" "python3-venv python import ensurepip")
fashion_mnist=/usr/share/datasets/fashion-mnist
data_packages=("dataset-fashion-mnist file $fashion_mnist/train-images-idx3-ubyte.gz")

is_present() {
    local kind=$1 what=$2 name
    case $kind in
    program) command -v "${what%% *}" ;;
    file) [[ -e $what ]] ;;
    header) ${CC:-cc} -E -x c - <<<"#include <$what>" ;;
    python) "$python" -c "$what" ;;
    library)
        for name in $what; do
            pkg-config --exists "$name" && return
        done
        false
        ;;
    esac >/dev/null 2>&1
}

is_installed() {
    has_apt && [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$1" 2>/dev/null) == installed* ]]
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# The services that a package would run from now on.
units_of() {
    case $1 in
    openssh-server) echo ssh.socket ssh.service ;;
    munge | prometheus | slurmctld | slurmd) echo "$1.service" ;;
    esac
}

# Tests start daemons of their own, so an installation must neither start nor enable any.
apt_install() (
    policy=/usr/sbin/policy-rc.d
    added_policy=false
    # shellcheck disable=SC2317  # called by the trap
    tidy_up() {
        if $added_policy; then as_root rm -f "$policy"; fi
        command -v systemctl >/dev/null || return 0
        for package in "${packages[@]}"; do
            for unit in $(units_of "$package"); do
                as_root systemctl disable "$unit" >/dev/null 2>&1 || true
            done
        done
    }
    packages=("$@")
    trap tidy_up EXIT
    if [[ ! -e $policy && ! -L $policy ]]; then
        added_policy=true
        printf '#!/bin/sh\nexit 101\n' | as_root tee "$policy" >/dev/null
        as_root chmod 755 "$policy"
    fi
    apt=(env DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1
        apt-get -qq -o DPkg::Lock::Timeout=600)
    # One broken source of the user's should not stop us using the others.
    as_root "${apt[@]}" update || say "apt-get update failed: trying the package lists as they are"
    quietly as_root "${apt[@]}" install -y --no-install-recommends --no-remove "$@"
)

# Takes entries like those of $build_packages.
need_packages() {
    local entry package kind what missing=()
    for entry in "$@"; do
        read -r package kind what <<<"$entry"
        is_present "$kind" "$what" || is_installed "$package" || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    has_apt || die "install what Debian calls these packages, and run this again: ${missing[*]}"
    ((EUID == 0)) || command -v sudo >/dev/null ||
        die "packages are missing, and there is no sudo. As root, run: apt-get install ${missing[*]}"
    say "Installing missing packages$( ((EUID == 0)) || echo " with sudo"): ${missing[*]}"
    apt_install "${missing[@]}"
}

# Whether the stamp file $1 holds the text $2, which says how something was last made.
is_current() {
    [[ -f $1 && $(<"$1") == "$2" ]]
}

pip_install() {
    local environment=$1
    shift
    quietly "$environment/bin/python" -m pip install --disable-pip-version-check "$@"
}

# Makes a virtual environment in the folder $1, with the tools that the file $2 lists: by default,
# those of the tests.
need_venv() {
    local folder=$1 list=${2:-$root/tests/requirements.txt} recipe
    recipe=$(echo "$folder" && "$python" -VV && cat "$list")
    is_current "$folder/tools.stamp" "$recipe" && return
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
        die "the tools of ${list#"$root"/} need Python 3.10 or newer: set PYTHON to one"
    say "Installing ${list#"$root"/} in ${folder#"$root"/}"
    quietly "$python" -m venv --clear "$folder"
    # Compiled now: under PYTHONDONTWRITEBYTECODE, every worker of every test would compile NumPy.
    pip_install "$folder" -r "$list"
    echo "$recipe" >"$folder/tools.stamp"
}

# Prints what changes whenever a source of the build does.
sources_digest() (
    cd "$root" && find common launch scheduler server worker tests/{bench,sim,unit} meson* pyproject.toml \
        -name __pycache__ -prune -o -type f -print0 | LC_ALL=C sort -z | xargs -0 cksum | cksum
)

# Prints where launch/wheel works for $python. The folder has the name of that one's library,
# such as python3.11 or python3.13t.
wheel_folder() {
    local library
    library=$("$python" -c 'import sysconfig; print(sysconfig.get_path("stdlib"))') ||
        die "cannot run $python: set PYTHON to an interpreter"
    echo "$build/manylinux/${library##*/}"
}

# Sets up the folder $1 with the meson options that follow, unless it already has them.
configure() {
    local folder=$1 recipe again=()
    shift
    recipe="$(meson --version) $*"
    if [[ -f $folder/build.ninja ]]; then
        is_current "$folder/configured.stamp" "$recipe" && return
        again=(--reconfigure)
    fi
    say "Configuring ${folder#"$root"/}"
    quietly meson setup "${again[@]}" "$@" "$folder" "$root"
    echo "$recipe" >"$folder/configured.stamp"
}

# Puts the four programs on PATH, as built in the folder $1.
use_programs_of() {
    PATH=$1/scheduler:$1/server:$1/worker/cli:$root/launch:$PATH
}
