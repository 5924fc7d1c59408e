"""The ways to install, and the manual's examples.

tests/run itself installs from the clone. A test that compiles makes one build serve several ways.
"""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import pskv
from harness import python_command

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "docs/examples"
PROGRAMS = ["pskv-launch", "pskv-scheduler", "pskv-server", "pskv-worker"]
OUTER_PROJECT = """
project('outer', 'c')
executable('embed', 'embed.c', dependencies: dependency('pskv', fallback: 'pskv'), install: true)
"""
# That takes minutes on two slow cores, beside other tests.
compiles_everything = pytest.mark.timeout(900)


def run(*command, **env):
    words = [str(word) for word in command]
    result = subprocess.run(words, env={**os.environ, **env}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_of_the_sources(folder):
    shutil.copytree(
        ROOT,
        folder,
        ignore=lambda at, names: [
            name
            for name in names
            if Path(at) == ROOT and name.startswith(("build", "dist", ".git"))
        ],
    )
    return folder


def last_accuracy(process):
    return float(re.findall(r"test accuracy (\S+)", process.stdout)[-1])


def test_the_numpy_example_alone_and_in_a_job(cluster):
    command = python_command(EXAMPLES / "softmax.py")
    alone = cluster.alone(command)["worker 0"]
    assert alone.wait() == 0
    assert last_accuracy(alone) > 0.95
    job = cluster.launch(command, workers=3, servers=2)
    job.finish()
    assert last_accuracy(job["launcher"]) > 0.95


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/tables.md", "docs/rows.md"])
def test_the_python_examples_in_the_manual(cluster, page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    cluster.run("".join(blocks), workers=3)


def apt_advice(folder: Path, **env: str) -> list[str]:
    """The packages in the command that a failing `pip install` leaves on the screen."""
    pip = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-index"]
    command = [*pip, "--target", folder / "target", f"-Cbuild-dir={folder}/build", ROOT]
    result = subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True)
    assert result.returncode != 0
    # pip adds a dozen lines of its own.
    screen = "\n".join(result.stderr.splitlines()[-18:])
    found = re.search(r"(?m)^ *sudo apt-get install (.*)$", screen)
    assert found, result.stderr
    return found[1].split()


@pytest.mark.slow
def test_pip_names_every_missing_library_and_no_other(tmp_path: Path) -> None:
    descriptions = tmp_path / "pkgconfig"
    descriptions.mkdir()
    folders = run("pkg-config", "--variable=pc_path", "pkg-config").strip().split(":")
    for path in (path for folder in folders for path in Path(folder).glob("*.pc")):
        if path.stem not in ("libzmq", "libmicrohttpd"):
            shutil.copy(path, descriptions)
    advice = apt_advice(tmp_path, PKG_CONFIG_LIBDIR=str(descriptions), PKG_CONFIG_PATH="")
    assert advice == ["libzmq3-dev", "libmicrohttpd-dev"]


@pytest.mark.slow
def test_pip_names_a_missing_compiler_and_pkg_config_too(tmp_path: Path) -> None:
    tools = tmp_path / "bin"
    tools.mkdir()
    for name in "meson", "ninja", "patchelf":
        (tools / name).symlink_to(shutil.which(name))
    libraries = re.findall(r"(?m)^[^#\s]+", (ROOT / "launch/libraries.txt").read_text())
    assert apt_advice(tmp_path, PATH=str(tools)) == [*libraries, "pkg-config", "gcc", "libc6-dev"]


@pytest.mark.slow
@compiles_everything
def test_a_c_program_builds_with_a_subproject_and_against_what_that_installs(cluster, tmp_path):
    outer, prefix, program = tmp_path / "outer", tmp_path / "prefix", tmp_path / "embed"
    copy_of_the_sources(outer / "subprojects/pskv")
    shutil.copy(EXAMPLES / "embed.c", outer)
    (outer / "meson.build").write_text(OUTER_PROJECT)
    options = [f"--prefix={prefix}", "--libdir=lib", "--buildtype=plain"]
    run("meson", "setup", outer / "build", outer, *options, "--force-fallback-for=pskv")
    run("meson", "install", "-C", outer / "build")
    shutil.rmtree(outer)
    assert sorted(os.listdir(prefix / "bin")) == ["embed", *PROGRAMS]

    headers = "".join(path.read_text() for path in (prefix / "include").iterdir())
    declared = re.findall(r"^PSKV_API [^(]*?(\w+)\(", headers, re.MULTILINE)
    symbols = run("nm", "-D", "--defined-only", prefix / "lib/libpskv.so").splitlines()
    assert sorted(line.split()[-1] for line in symbols) == sorted(declared)

    flags = run(
        "pkg-config", "--cflags", "--libs", "pskv", PKG_CONFIG_PATH=prefix / "lib/pkgconfig"
    )
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    run("cc", *strict, EXAMPLES / "embed.c", *flags.split(), "-o", program)
    env = {"PATH": f"{prefix}/bin:/usr/bin:/bin", "LD_LIBRARY_PATH": prefix / "lib"}
    for built in (program, prefix / "bin/embed"):
        job = cluster.launch([built], workers=3, env=env)
        job.finish()
        assert "y = 3.000x -1.000" in job["launcher"].stdout


@pytest.mark.slow
@compiles_everything
def test_a_git_url_gives_a_whole_wheel_that_works_on_its_own(cluster, tmp_path):
    repository = copy_of_the_sources(tmp_path / "repository")
    shutil.copy(ROOT / ".gitignore", repository)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
        run(*git, *words, GIT_CONFIG_GLOBAL=os.devnull)
    pip = [sys.executable, "-m", "pip"]
    quickly = "--config-settings=setup-args=-Dbuildtype=plain"
    wheel_options = ["--no-deps", "--no-build-isolation", "--no-cache-dir", quickly]
    run(*pip, "wheel", *wheel_options, "-w", tmp_path, f"git+{repository.as_uri()}")
    shutil.rmtree(repository)
    [wheel] = tmp_path.glob("pskv-*.whl")

    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
        [metadata] = [archive.read(name).decode() for name in names if name.endswith("/METADATA")]
    assert re.findall(r"^Requires-Dist: (\w+)[^;\n]*$", metadata, re.MULTILINE) == ["numpy"]
    sources = {
        str(path.relative_to(package.parent))
        for package in (ROOT / "worker/python/pskv", ROOT / "launch/pskv_launch")
        for path in package.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert sources <= names
    built = [re.sub(r"-\d[\d.]*\.data|\.cpython[^.]*", "", name) for name in names - sources]
    assert sorted(name for name in built if ".dist-info/" not in name) == [
        "pskv/_core.so",
        "pskv/libpskv.so",
        *(f"pskv/scripts/{program}" for program in PROGRAMS[1:]),
    ]

    # NumPy is borrowed from here, so that the test needs no package index.
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(*pip, "--python", venv / "bin/python", "install", "--no-deps", "--no-index", wheel)
    [site_packages] = venv.glob("lib/*/site-packages")
    (site_packages / "borrowed.pth").write_text(str(Path(np.__file__).parents[1]))
    env = {"PATH": venv / "bin", "PYTHONPATH": None, "LD_LIBRARY_PATH": None}
    job = cluster.launch(["python", EXAMPLES / "softmax.py"], env=env)
    job.finish()
    assert last_accuracy(job["launcher"]) > 0.95
    for program in PROGRAMS:
        assert pskv.__version__ in run(venv / "bin" / program, "--version")
    maps = "import pskv; print(open('/proc/self/maps').read())"
    assert str(site_packages / "pskv/libpskv.so") in run(venv / "bin/python", "-c", maps)
