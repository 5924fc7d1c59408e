"""The manylinux wheel that launch/wheel makes, and tests/cuda, which runs from it."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import gpu
from data_files import FASHION_MNIST
from frameworks import DOCS, ENV, frameworks_command, torch_command
from harness import LONG_JOB_S, Cluster, Process
from strangers import STRANGER

pytestmark = pytest.mark.slow

ROOT = DOCS.parent
IS_ROOT = os.geteuid() == 0
UNSHARE = ["unshare", "--net", "--mount", "--pid", "--kill-child"]
UNSHARE += [] if IS_ROOT else ["--map-root-user"]
# What every manylinux system has.
OF_THE_SYSTEM = r"(ld-linux.*|lib(c|m|z|pthread|resolv|gcc_s|stdc\+\+))\.so"
# The root stays as it is: all that is written goes to a /tmp of its own.
ENTER_ROOT = """
root=$1 folder=$2 && shift 2
mount --bind "$root" "$root"
mount -o remount,bind,ro "$root"
mount --rbind /dev "$root/dev"
mount -t proc proc "$root/proc"
mount --bind "$folder" "$root/tmp"
mkdir "$folder/data" "$folder/dist" "$folder/examples"
for name in data dist examples; do
    mount --bind "$1" "$root/tmp/$name" && shift
done
exec chroot "$@"
"""
INSTALL_AND_TRAIN = """
if /sbin/ldconfig -p | grep -E 'lib(zmq|msgpack|jansson|microhttpd|openblas|sodium|gfortran)' ||
    command -v cc; then
    exit 1
fi
cd
python3 -m venv venv
venv/bin/pip install --quiet --no-index --find-links dist --find-links dist/tools pskv
PATH=$HOME/venv/bin:$PATH
pskv-launch -n 2 -s 2 python examples/softmax.py >python.txt
pskv-launch -n 2 -s 2 pskv-worker train --model mlp --data data --epochs 1 >trainer.txt
"""
BESIDE_TORCH_AND_PYZMQ = """
import {}
import pskv.torch

with zmq.Context() as context, context.socket(zmq.PAIR) as near, context.socket(zmq.PAIR) as far:
    far.connect(f"tcp://127.0.0.1:{{near.bind_to_random_port('tcp://127.0.0.1')}}")
    with pskv.create("dist_sync") as kv:
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
        optimizer = pskv.torch.DistributedOptimizer(optimizer, model, kv)
        # One worker's point alone does not fix the line.
        x = torch.tensor([2.0 * kv.rank - 1])
        for _ in range(30):
            optimizer.zero_grad()
            (model(x) - (3 * x - 1)).square().sum().backward()
            optimizer.step()
            near.send_string(f"y = {{model.weight.item():.3f}}x {{model.bias.item():.3f}}")
            line = far.recv_string()
print(line, pskv.__file__)
"""
FOREIGN_OPENSSL_CNF = """
config_diagnostics = 1
openssl_conf = start
[start]
providers = providers
alg_section = algorithms
[providers]
elsewhere = elsewhere
[elsewhere]
activate = 1
[algorithms]
default_properties = fips=yes
"""


def prepared(variable: str) -> Path:
    if variable not in os.environ:
        pytest.skip(f"needs {variable}, which tests/run --all sets on Debian")
    return Path(os.environ[variable])


def output_of(*command: object, **env: str) -> str:
    words = [str(word) for word in command]
    return subprocess.check_output(words, env={**os.environ, **env}, text=True)


def run_offline(cluster: Cluster, *command: object, **env: object) -> Process:
    """Runs it to its end in namespaces of its own, where loopback is the only network."""
    if subprocess.run([*UNSHARE, "true"], capture_output=True, check=False).returncode:
        pytest.skip("namespaces are not allowed here")
    script = 'ip link set lo up && "$@"'
    words = [*UNSHARE, "--mount-proc", "sh", "-c", script, "sh", *command]
    return cluster.alone(words, env).wait(timeout_s=LONG_JOB_S)["worker 0"]


def install(wheel: Path, *options: object, **env: str) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--ignore-installed"]
    output_of(*pip, "--no-compile", *options, wheel, **env)


@pytest.fixture(scope="module")
def wheel() -> Path:
    return prepared("TEST_WHEEL")


@pytest.fixture(scope="module")
def installed(wheel: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("installed")
    install(wheel, "--target", folder)
    return folder


def using(installed: Path) -> dict[str, object]:
    return {**ENV, "PYTHONPATH": installed, "PATH": f"{installed}/bin:/usr/bin:/bin"}


def test_it_installs_and_trains_in_a_fresh_debian(cluster: Cluster, wheel: Path) -> None:
    root, folder = prepared("TEST_FRESH_ROOT"), cluster.folder / "tmp"
    folder.mkdir()
    folder.chmod(0o1777)
    # A user namespace has only the one user.
    user = [f"--userspec={STRANGER}:{STRANGER}"] if IS_ROOT else []
    mounts = [root, folder, FASHION_MNIST, wheel.parent, DOCS / "examples"]
    env = ["env", "-i", "HOME=/tmp", "PATH=/usr/bin:/bin", "OPENBLAS_NUM_THREADS=1"]
    inside = [*user, root, *env, "sh", "-exc", INSTALL_AND_TRAIN]
    assert run_offline(cluster, "sh", "-ec", ENTER_ROOT, "sh", *mounts, *inside).status == 0
    for name, least in ("python.txt", 0.95), ("trainer.txt", 0.8):
        accuracies = re.findall(r"test accuracy ([\d.]+)", (folder / name).read_text())
        assert float(accuracies[-1]) > least


@pytest.mark.parametrize("order", ["pskv, torch, zmq", "torch, zmq, pskv", "zmq, pskv, torch"])
def test_it_works_beside_pytorch_and_pyzmq(cluster: Cluster, installed: Path, order: str) -> None:
    command = frameworks_command("-c", BESIDE_TORCH_AND_PYZMQ.format(order))
    job = cluster.start(command, env={**using(installed), "PSKV_TRANSPORT": "tcp"})
    job.finish(timeout_s=LONG_JOB_S)
    for name in job.workers:
        assert job[name].stdout == f"y = 3.000x -1.000 {installed}/pskv/__init__.py\n"


def test_it_ignores_the_systems_openssl_cnf(cluster: Cluster, installed: Path) -> None:
    settings = cluster.folder / "openssl.cnf"
    settings.write_text(FOREIGN_OPENSSL_CNF)
    env = {"OPENSSL_CONF": settings, "PSKV_TRANSPORT": "tcp"}
    command = ["pskv-worker", "train", "--data", FASHION_MNIST, "--model", "softmax", "--epochs", 1]
    # The file stops the system's OpenSSL.
    obedient = subprocess.run(["openssl", "rand", "-hex", "1"], env=cluster.environment(env))
    assert obedient.returncode != 0
    env.update(using(installed))
    cluster.start(command, env=env).finish()
    cluster.start([sys.executable, "-c", "import pskv; pskv.create().close()"], env=env).finish()


def test_the_launcher_starts_the_programs_with_no_script_between(
    cluster: Cluster, installed: Path
) -> None:
    flags = cluster.flags

    def worker(kv: object) -> None:
        flags.set("started")
        flags.wait("seen")

    job = cluster.launch(worker, workers=1, env=using(installed))
    flags.wait("started")
    for name in "scheduler", "server 0":
        program = Path(f"/proc/{job.pid(name)}/exe").resolve()
        assert program == installed / f"bin/pskv-{name.split()[0]}"
    flags.set("seen")
    job.finish()


def test_it_needs_only_what_its_tag_promises(wheel: Path, installed: Path, tmp_path: Path) -> None:
    [promised] = re.findall(r"-manylinux_2_(\d+)_", wheel.name)
    files = [*installed.glob("pskv/*.so"), *installed.glob("bin/pskv-[sw]*")]
    assert len(files) == 5
    symbols = output_of("objdump", "-T", *files, *installed.glob("pskv.libs/*"))
    assert max(map(int, re.findall(r"\bGLIBC_2\.(\d+)", symbols))) <= int(promised)

    # As `pip install --user` lays it out.
    install(wheel, "--prefix", tmp_path)
    files += tmp_path.glob("bin/pskv-[sw]*")
    assert len(files) == 8
    for name, path in re.findall(r"(\S+) => (\S+)", output_of("ldd", *files)):
        assert re.match(OF_THE_SYSTEM, name) or "/pskv.libs/" in path or "/pskv/libpskv" in path


def test_it_is_small_and_has_each_librarys_licence(wheel: Path) -> None:
    assert wheel.stat().st_size < 30e6
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        texts = {
            name.partition(".dist-info/licenses/")[2]: archive.read(name).decode()
            for name in names
            if ".dist-info/licenses/" in name
        }
    rows = re.findall(r"(?m)^(lib\S+) (\S+) \S+=\d\S*$", texts["BUNDLED.txt"])
    libraries = {name for name in names if name.startswith("pskv.libs/")}
    assert {f"pskv.libs/{library}" for library, _ in rows} == libraries
    copyrights = "".join(texts[f"{package}.copyright"] for _, package in rows)
    referred = set(re.findall(r"/usr/share/(common-licenses/[\w.-]*\w)", copyrights))
    assert "common-licenses/LGPL-3" in referred
    assert {name for name in referred if Path("/usr/share", name).exists()} <= set(texts)


@pytest.mark.usefixtures("wheel")
def test_the_cuda_command_runs_tests_with_no_network(cluster: Cluster) -> None:
    """The checks' twins on the CPU stand in for those on a GPU."""
    [python] = torch_command()
    arguments = ["-m", "not cuda", "-k", "test_dense_models"]
    env = {"PYTHON": python, "TEST_TORCH_PREFIX": None, "TEST_TORCH_CHECK": "local_sgd"}
    process = run_offline(cluster, ROOT / "tests/cuda", *arguments, **env)
    assert process.status == 0
    assert " 1 passed, " in process.stdout


@pytest.mark.usefixtures("wheel")
def test_the_cuda_command_skips_only_without_a_gpu(cluster: Cluster) -> None:
    if gpu.is_present():
        pytest.skip("needs a machine with no GPU")
    [python] = torch_command()
    without = run_offline(cluster, ROOT / "tests/cuda", PYTHON=python)
    assert without.status == 0
    [skipped] = re.findall(r"= (\d+) skipped, \d+ deselected in", without.stdout)

    stand_in = cluster.folder / "nvidia-smi"
    stand_in.write_text("#!/bin/sh\necho 'GPU 0: a stand-in'\n")
    stand_in.chmod(0o755)
    path = f"{cluster.folder}:{os.environ['PATH']}"
    idle = run_offline(cluster, ROOT / "tests/cuda", PYTHON=python, PATH=path)
    assert idle.status == 1
    assert "has a GPU, but PyTorch cannot use it" in idle.stdout
    assert f" deselected, {skipped} errors in" in idle.stdout
