# shellcheck shell=bash
# shellcheck disable=SC2034  # the variables are for the scripts that source this one
# Sourced by tests/run and the scripts in .ci: the tools and environments that tests run in.

# shellcheck source=launch/setup.sh
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../launch/setup.sh"

venv=$build/venv
torch_version=2.13
werror=-Dwerror=${TEST_WERROR:-false}

has_python_h='import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")'
test_packages=(
    "${build_packages[@]}"
    "${data_packages[@]}"
    "libcunit1-dev library cunit"
    "patchelf program patchelf"
    "python3-dev python $has_python_h"
    "python3-venv python import ensurepip"
    "iproute2 program ip"
    "openssh-client program ssh"
    "openssl program openssl"
    "rsync program rsync"
)
slow_test_packages=(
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

pip_install() {
    local environment=$1
    shift
    quietly "$environment/bin/python" -m pip install --disable-pip-version-check "$@"
}

# Makes a virtual environment in the folder $1, with the tools of requirements.txt.
need_venv() {
    local folder=$1 recipe
    recipe=$(echo "$folder" && "$python" -VV && cat "$root/tests/requirements.txt")
    is_current "$folder/tools.stamp" "$recipe" && return
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
        die "the test tools need Python 3.10 or newer: set PYTHON to one"
    say "Installing tests/requirements.txt in ${folder#"$root"/}"
    quietly "$python" -m venv --clear "$folder"
    # Compiled now: under PYTHONDONTWRITEBYTECODE, every worker of every test would compile NumPy.
    pip_install "$folder" -r "$root/tests/requirements.txt"
    echo "$recipe" >"$folder/tools.stamp"
}

# Installs the project by pip in the environment $1, building in the folder $2 with the meson
# options that follow. Does nothing if no source has changed since.
install_project() {
    local environment=$1 folder=$2 stamp=$1/project.stamp recipe option settings=()
    shift 2
    recipe=$(echo "$@" && cd "$root" &&
        find common launch scheduler server worker tests/{bench,sim,unit} meson* pyproject.toml \
            -name __pycache__ -prune -o -type f -printf '%p %s %T@\n' | sort | cksum)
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

# Runs pytest from the environment $1, whose programs are then the first on PATH. Tests wait much
# of their time, so more run at once than there are cores.
run_pytest() {
    local environment=$1 at_once=$(($(nproc) + 1))
    shift
    PATH=$environment/bin:$PATH "$environment/bin/pytest" -c "$root/pyproject.toml" -ra \
        -n "$((at_once < 6 ? at_once : 6))" --dist worksteal "$@"
}
