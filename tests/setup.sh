# shellcheck shell=bash
# shellcheck disable=SC2034  # the variables are for the scripts that source this one
# Sourced by tests/run and the scripts in .ci: the tools and environments that tests run in.

# shellcheck source=launch/setup.sh
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../launch/setup.sh"

venv=$build/venv
torch_version=2.13
language_model=distilbert/distilgpt2
werror=-Dwerror=${TEST_WERROR:-false}

test_packages=(
    "${build_packages[@]}"
    "${data_packages[@]}"
    "${pip_packages[@]}"
    "libcunit1-dev library cunit"
    "patchelf program patchelf"
    "iproute2 program ip"
    "openssh-client program ssh"
    "openssl program openssl"
    "rsync program rsync"
)
slow_test_packages=(
    "debootstrap program debootstrap"
    "git program git"
    # Debian ranks it below Open MPI, which stays `mpirun`.
    "mpich program mpirun.mpich"
    "munge program munged"
    "nftables program nft"
    "openmpi-bin program ompi_info"
    "openssh-server program sshd"
    "prometheus program promtool"
    "slurm-client program srun"
    "slurmctld program slurmctld"
    "slurmd program slurmd"
    "socat program socat"
    "tcpdump program tcpdump"
    "tcsh program tcsh"
)
# Ubuntu has Chromium only as a snap, whose installation starts daemons.
grep -qs '^ID.*ubuntu' /etc/os-release || slow_test_packages+=("chromium program chromium")

# Installs the project by pip in the environment $1, building in the folder $2 with the meson
# options that follow. Does nothing if no source has changed since.
install_project() {
    local environment=$1 folder=$2 stamp=$1/project.stamp recipe option settings=()
    shift 2
    recipe=$(echo "$@" && sources_digest)
    is_current "$stamp" "$recipe" && return
    for option in "$@"; do
        settings+=(--config-settings "setup-args=$option")
    done
    say "Building and installing the Python package in ${environment#"$root"/}"
    # The folder of an earlier environment may name another interpreter or version of meson.
    [[ -f $stamp ]] || rm -rf "$folder"
    : >"$stamp"
    PATH=$environment/bin:$PATH pip_install "$environment" --no-build-isolation --no-deps \
        --force-reinstall --config-settings "build-dir=$folder" "${settings[@]}" "$root"
    echo "$recipe" >"$stamp"
}

# Exports TEST_TORCH_PREFIX, an environment with PyTorch, and makes one if that names none. Its
# Python has the version of ours, so that it can load the same build of pskv.
need_torch() {
    local version recipe
    if [[ -n ${TEST_TORCH_PREFIX-} ]]; then
        [[ -x $TEST_TORCH_PREFIX/bin/python ]] ||
            die "TEST_TORCH_PREFIX is set, but there is no $TEST_TORCH_PREFIX/bin/python"
        return
    fi
    export TEST_TORCH_PREFIX=$build/torch
    version=$("$python" -c 'import sys; print(*sys.version_info[:2], sep=".")')
    recipe="$TEST_TORCH_PREFIX $version $torch_version"
    is_current "$TEST_TORCH_PREFIX/torch.stamp" "$recipe" && return
    say "Installing PyTorch $torch_version for the CPU in build/torch"
    rm -rf "$TEST_TORCH_PREFIX"
    if command -v micromamba >/dev/null; then
        quietly micromamba create -y -p "$TEST_TORCH_PREFIX" --override-channels -c conda-forge \
            "python=$version" "pytorch-cpu=$torch_version" numpy pip
    else
        quietly "$python" -m venv "$TEST_TORCH_PREFIX"
        # PyPI's own build brings gigabytes of CUDA.
        pip_install "$TEST_TORCH_PREFIX" --extra-index-url https://download.pytorch.org/whl/cpu \
            "torch==$torch_version.*" numpy
    fi
    echo "$recipe" >"$TEST_TORCH_PREFIX/torch.stamp"
}

# Exports TEST_FRAMEWORKS_PREFIX: an environment with the packages of frameworks.txt, which sees
# those of the PyTorch environment too.
need_frameworks() {
    local recipe packages
    need_torch
    export TEST_FRAMEWORKS_PREFIX=$build/frameworks
    recipe=$(echo "$TEST_FRAMEWORKS_PREFIX $TEST_TORCH_PREFIX" && cat "$root/tests/frameworks.txt")
    is_current "$TEST_FRAMEWORKS_PREFIX/frameworks.stamp" "$recipe" && return
    say "Installing tests/frameworks.txt in build/frameworks"
    quietly "$TEST_TORCH_PREFIX/bin/python" -m venv --clear "$TEST_FRAMEWORKS_PREFIX"
    packages='import sysconfig; print(sysconfig.get_path("platlib"))'
    "$TEST_TORCH_PREFIX/bin/python" -c "$packages" \
        >"$("$TEST_FRAMEWORKS_PREFIX/bin/python" -c "$packages")/torch.pth"
    pip_install "$TEST_FRAMEWORKS_PREFIX" -r "$root/tests/frameworks.txt"
    echo "$recipe" >"$TEST_FRAMEWORKS_PREFIX/frameworks.stamp"
}

# Exports TEST_LANGUAGE_MODEL, a folder with distilgpt2, and downloads that if it names none.
need_language_model() {
    [[ -z ${TEST_LANGUAGE_MODEL-} ]] || return 0
    export TEST_LANGUAGE_MODEL=$build/distilgpt2
    is_current "$TEST_LANGUAGE_MODEL/model.stamp" "$language_model" && return
    say "Downloading $language_model from Hugging Face to build/distilgpt2"
    quietly "$TEST_FRAMEWORKS_PREFIX/bin/hf" download "$language_model" config.json \
        model.safetensors tokenizer.json tokenizer_config.json --local-dir "$TEST_LANGUAGE_MODEL"
    echo "$language_model" >"$TEST_LANGUAGE_MODEL/model.stamp"
}

# Exports TEST_MXNET_PREFIX like TEST_TORCH_PREFIX. MXNet's last release needs an old NumPy, which
# has no build for Python 3.12 or later.
need_mxnet() {
    local recipe packages=(mxnet==1.9.1 "numpy<1.24")
    if [[ -n ${TEST_MXNET_PREFIX-} ]]; then
        [[ -x $TEST_MXNET_PREFIX/bin/python ]] ||
            die "TEST_MXNET_PREFIX is set, but there is no $TEST_MXNET_PREFIX/bin/python"
        return
    fi
    if [[ $(uname -m) != x86_64 ]] ||
        ! "$python" -c 'import sys; sys.exit(sys.version_info >= (3, 12))'; then
        say "Leaving MXNet out: it needs x86-64, and Python 3.11 or older (set PYTHON)"
        return
    fi
    export TEST_MXNET_PREFIX=$build/mxnet
    recipe="$TEST_MXNET_PREFIX $("$python" -VV) ${packages[*]}"
    is_current "$TEST_MXNET_PREFIX/mxnet.stamp" "$recipe" && return
    say "Installing ${packages[*]} in build/mxnet"
    quietly "$python" -m venv --clear "$TEST_MXNET_PREFIX"
    pip_install "$TEST_MXNET_PREFIX" "${packages[@]}"
    echo "$recipe" >"$TEST_MXNET_PREFIX/mxnet.stamp"
}

# Exports TEST_WHEEL, the manylinux wheel, and leaves beside it what tests/cuda needs.
need_wheel() {
    has_apt || { say "Leaving the wheel out: it needs Debian or Ubuntu" && return; }
    TEST_WHEEL=$("$root/launch/wheel")
    export TEST_WHEEL
    "$root/tests/cuda" --prepare
}

# Exports TEST_FRESH_ROOT: a minimal system of this one's release, with Python and nothing else.
need_fresh_root() {
    local folder=$build/fresh-root release mirror options=(--variant=minbase --include=python3-venv)
    if ! grep -qsx ID=debian /etc/os-release; then
        say "Leaving the fresh root out: it needs Debian"
        return
    fi
    export TEST_FRESH_ROOT=$folder
    release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
    is_current "$folder/root.stamp" "$release ${options[*]}" && return
    mirror=$(mirror_of "$release")
    # An image may come without apt's lists.
    [[ -n $mirror ]] || { quietly as_root apt-get update && mirror=$(mirror_of "$release"); }
    [[ -n $mirror ]] || die "apt has no source for Debian $release: add one"
    say "Installing Debian $release with Python in build/fresh-root"
    as_root rm -rf --one-file-system "$folder"
    mkdir -p "$folder"
    # In a namespace, so that an interruption leaves nothing mounted.
    if ! as_root unshare --mount true; then
        say "Leaving the fresh root out: it needs mount namespaces"
        unset TEST_FRESH_ROOT
        return
    fi
    quietly as_root unshare --mount debootstrap "${options[@]}" "$release" "$folder" "$mirror"
    as_root rm -rf "$folder"/dev/* "$folder"/var/cache/apt
    # The user must be able to delete build/.
    as_root chown -hR "$(id -u):$(id -g)" "$folder"
    echo "$release ${options[*]}" >"$folder/root.stamp"
}

mirror_of() {
    # shellcheck disable=SC2016  # apt's variable, not the shell's
    apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' "Codename: $1" | sed -n 1p
}

# Runs pytest from the environment $1, whose programs are then the first on PATH. Tests wait much
# of their time, so more run at once than there are cores.
run_pytest() {
    local environment=$1 at_once=$(($(nproc) + 1))
    shift
    PATH=$environment/bin:$PATH "$environment/bin/pytest" -c "$root/pyproject.toml" -ra \
        -n "$((at_once < 6 ? at_once : 6))" --dist worksteal "$@"
}
