"""What scripts rely on: Python's names and signatures, flags, settings, and the HTTP routes.

interface.txt records them. After adding to any of them, write it again:

    PATH=$PWD/build/venv/bin:$PATH PYTHONPATH=tests/cluster/support \
        python tests/cluster/guards/test_interface.py

Lines may only be added, or gain a choice or an optional argument at the end. Any other change
breaks the scripts that were written for a release.
"""

import ast
import pkgutil
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

import pskv
from harness import Cluster
from monitoring import Endpoint
from pskv_launch import options

RECORD = Path(__file__).with_name("interface.txt")
SETTINGS_PAGE = Path(__file__).parents[3] / "docs/settings.md"
PACKAGE = Path(pskv.__file__).parent
MODULES = {
    "pskv": "__init__.py",
    "pskv.mxnet": "mxnet.py",
    "pskv.torch": "torch/__init__.py",
    "pskv.torch.lightning": "torch/lightning.py",
    "pskv.torch.transformers": "torch/transformers.py",
}
MADE_BY_CALLS = ("Store", "Ticket")
PROGRAMS = ["pskv-scheduler", "pskv-scheduler status", "pskv-server", "pskv-worker"]
PROGRAMS += [f"pskv-worker {command}" for command in ("bench", "checkpoint", "shard", "train")]


def is_public(name):
    protocols = ("__init__", "__iter__", "__len__", "__enter__", "__exit__")
    return not name.startswith("_") or name in protocols


def signature(function):
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    decorators = map(ast.unparse, function.decorator_list)
    is_property = any(each.endswith(("property", ".setter")) for each in decorators)
    return "" if is_property else f"({ast.unparse(function.args)})"


def members(kind, definitions):
    """Each one's signature or default, with those of the bases that are ours."""
    found = {}
    for base in map(ast.unparse, kind.bases):
        if base in definitions:
            found.update(members(definitions[base], definitions))
    for node in kind.body:
        if isinstance(node, ast.AnnAssign):
            found[node.target.id] = f" = {ast.unparse(node.value)}" if node.value else ""
        elif isinstance(node, ast.FunctionDef):
            found[node.name] = signature(node)
            for each in ast.walk(node):
                is_set = isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store)
                if is_set and ast.unparse(each.value) == "self":
                    found[each.attr] = ""
    return {name: text for name, text in found.items() if is_public(name)}


def python_lines(package):
    """From the sources, since PyTorch and MXNet are slow to import, and may be absent."""
    trees = {path: ast.parse(path.read_text()) for path in sorted(package.rglob("*.py"))}
    kinds = (ast.ClassDef, ast.FunctionDef)
    definitions = {n.name: n for tree in trees.values() for n in tree.body if isinstance(n, kinds)}
    for module, file in MODULES.items():
        [names] = [n.value for n in trees[package / file].body if "__all__ =" in ast.unparse(n)]
        for name in ast.literal_eval(names):
            node = definitions[name]
            if isinstance(node, ast.FunctionDef):
                yield f"{module}.{name}{signature(node)}"
                continue
            bases = [b for b in map(ast.unparse, node.bases) if b.endswith(("Error", "Exception"))]
            # A dataclass takes its fields in this order.
            fields = [n.target.id for n in node.body if isinstance(n, ast.AnnAssign)]
            yield f"{module}.{name}: {' '.join([*bases, *filter(is_public, fields)])}".strip(": ")
            for member, text in sorted(members(node, definitions).items()):
                if not (member == "__init__" and name in MADE_BY_CALLS):
                    yield f"{module}.{name}.{member}{text}"


def command_lines():
    for action in options._parser()._actions:
        choices = "|".join(map(str, action.choices or ["VALUE"]))
        value = "" if action.nargs == 0 else f" {choices}"
        yield from (f"pskv-launch {flag}{value}" for flag in action.option_strings)
    for program in PROGRAMS:
        text = subprocess.check_output([*program.split(), "--help"], text=True)
        for entry in re.findall(r"(?m)^  (--.*|[a-z]+(?=  ))", text):
            yield f"{program} {entry}"


def setting_lines():
    """A unit test holds this page to the table, which also has the workers' settings."""
    rows = SETTINGS_PAGE.read_text().partition("## All settings")[2].replace("`", "")
    for name, *columns in re.findall(
        r"(?m)^\| ([A-Z]+_\w+)[^|]*\|([^|]*)\|([^|]*)\|([^|]*)\|", rows
    ):
        yield f"{name}: {'; '.join(filter(None, map(str.strip, columns)))}"


def fields(value, path):
    if isinstance(value, list):
        return {path}.union(*(fields(each, path) for each in value))
    # Whether there is a culprit depends on the moment.
    if isinstance(value, dict) and not path.endswith("culprit"):
        return set().union(*(fields(each, f"{path}.{name}") for name, each in value.items()))
    return {path}


def http_lines(cluster):
    def worker(kv):
        kv.init("w", np.zeros(1))
        kv.init_table("t", values=np.zeros((1, 1)))
        kv.report(loss=1)
        if kv.rank == 0:
            flags.wait("never")
        kv.barrier()

    flags = cluster.flags
    endpoint = Endpoint.of(cluster.start(worker))
    documents = {
        "/status": endpoint.wait(
            lambda status: status["waiting"] and all(w["reported"] for w in status["workers"])
        ),
        "/keys": endpoint.wait(lambda page: any(key["rows"] for key in page["keys"]), "/keys"),
        "/history": endpoint.wait(lambda history: history["reported"], "/history"),
    }
    lines = set().union(*(fields(document, path) for path, document in documents.items()))
    for name, labels in re.findall(r"(?m)^(\w+)(\S*)", endpoint.text("/metrics")):
        lines.add(" ".join(["/metrics", name, *re.findall(r'(\w+)="', labels)]))
    lines |= {f"{path} {endpoint.request(path).status}" for path in ("/", "/healthz")}
    return sorted(lines)


def describe(cluster):
    return [*python_lines(PACKAGE), *command_lines(), *setting_lines(), *http_lines(cluster)]


def test_the_interface_is_as_recorded(cluster):
    present, recorded = set(describe(cluster)), set(RECORD.read_text().splitlines())
    assert sorted(recorded - present) == [], "these were removed or changed"
    assert sorted(present - recorded) == [], __doc__


def test_the_package_shows_only_what_it_lists():
    modules = {each.name for each in pkgutil.iter_modules([PACKAGE]) if is_public(each.name)}
    modules.remove("libpskv")  # it only looks like one
    of_torch = [f"torch.{each.name}" for each in pkgutil.iter_modules([PACKAGE / "torch"])]
    names = [*modules, *(name for name in of_torch if not name.startswith("torch._"))]
    assert {"pskv", *(f"pskv.{name}" for name in names)} == set(MODULES)
    assert {name for name in dir(pskv) if name[0] != "_"} - modules == set(pskv.__all__)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("def pushpull(", "def push_pull("),
        ("local_steps: int = 50", "local_steps: int = 5"),
        ("self.store = ", "self.kv = "),
        ("NoKeyError(Error, KeyError)", "NoKeyError(Error)"),
        (
            "    l1: float = 0.01\n    beta: float = 1.0",
            "    beta: float = 1.0\n    l1: float = 0.01",
        ),
    ],
)
def test_a_change_is_noticed(tmp_path, old, new):
    for path in PACKAGE.rglob("*.py"):
        copy = tmp_path / path.relative_to(PACKAGE)
        copy.parent.mkdir(exist_ok=True)
        copy.write_text(path.read_text().replace(old, new))
    assert set(python_lines(PACKAGE)) - set(python_lines(tmp_path))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        own = Cluster(Path(scratch))
        try:
            RECORD.write_text("".join(f"{line}\n" for line in describe(own)))
        finally:
            own.clean_up()
