"""Checks that the product's calls and includes go one way: structure.py ROOT BUILD_FOLDER.

Calls are read from the symbols of the built objects, so taking a function's address counts as a
call. Includes are read from the sources. Each subfolder counts as a folder of its own.
"""

import json
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

PRODUCT = ("common", "scheduler", "server", "worker")
MAX_RING_FILES = 3
# A folder, and what nothing in it or below it may include.
FORBIDDEN = {
    "common": ("scheduler", "server", "worker"),
    "scheduler": ("server", "worker"),
    "server": ("scheduler", "worker"),
    "server/partition": ("server/dense", "server/table"),
    "worker": ("scheduler", "server"),
}
# The one-process store runs a scheduler and a server inside the worker.
EXEMPT = "worker/lib/driver"
# The public header is the vocabulary of every folder, common/ too.
PUBLIC = "worker/include"
EXAMPLES_SHOWN = 3

# For each file or folder: those that it uses, with the symbols or includes by which it does.
Graph = dict[Path, dict[Path, set[str]]]


def product_objects(root: Path, build: Path) -> Iterator[tuple[Path, Path]]:
    """Each source of the product, with its object. Some sources are compiled several times."""
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = (build / entry["file"]).resolve()
        is_product = any(source.is_relative_to(root / folder) for folder in PRODUCT)
        # The tests compile some sources again, with faults planted.
        if is_product and not entry["output"].startswith("tests/"):
            yield source.relative_to(root), build / entry["output"]


def call_graph(root: Path, build: Path) -> Graph:
    defined: dict[str, set[Path]] = defaultdict(set)
    used: dict[str, set[Path]] = defaultdict(set)
    for source, built in product_objects(root, build):
        symbols = subprocess.check_output(["nm", "--extern-only", "-P", built], text=True)
        for symbol, kind, *_ in map(str.split, symbols.splitlines()):
            (used if kind in "Uvw" else defined)[symbol].add(source)
    if not defined:
        sys.exit(f"{build} is no build of {root}")
    graph: Graph = defaultdict(lambda: defaultdict(set))
    for symbol, callers in used.items():
        for caller in callers:
            for callee in defined[symbol] - {caller}:
                graph[caller][callee].add(symbol)
    return graph


def include_graph(root: Path) -> Graph:
    graph: Graph = defaultdict(lambda: defaultdict(set))
    for path in (path for folder in PRODUCT for path in (root / folder).rglob("*.[ch]")):
        source = path.relative_to(root)
        for name in re.findall(r'(?m)^\s*#\s*include\s*["<](.+?)[">]', path.read_text()):
            places = (folder / name for folder in (path.parent, root, root / PUBLIC))
            if found := next((place for place in places if place.is_file()), None):
                header = found.resolve().relative_to(root)
                if header.parent != source.parent:
                    graph[source.parent][header.parent].add(f"{source.name} includes {header.name}")
    return graph


def rings(graph: Graph) -> list[frozenset[Path]]:
    """The groups in which every member leads to every other, largest first."""
    reached = {}
    for start in graph:
        seen: set[Path] = set()
        due = [start]
        while due:
            new = graph.get(due.pop(), {}).keys() - seen
            seen |= new
            due += new
        reached[start] = seen
    groups = {frozenset(b for b in reached[a] if a in reached.get(b, ())) for a in reached}
    return sorted(filter(None, groups), key=lambda group: (-len(group), min(group)))


def describe_edge(graph: Graph, user: Path, used: Path) -> str:
    reasons = sorted(graph[user][used])
    more = f" and {len(reasons) - EXAMPLES_SHOWN} more" if reasons[EXAMPLES_SHOWN:] else ""
    return f"\n  {user} -> {used}: {', '.join(reasons[:EXAMPLES_SHOWN])}{more}"


def describe_ring(graph: Graph, ring: frozenset[Path]) -> str:
    pairs = sorted((user, used) for user in ring for used in ring & graph[user].keys())
    return "".join(describe_edge(graph, *pair) for pair in pairs)


def findings(root: Path, build: Path) -> Iterator[str]:
    calls, includes = call_graph(root, build), include_graph(root)
    for ring in rings(calls):
        if len(ring) > MAX_RING_FILES:
            text = f"{len(ring)} files call each other in a ring, and at most {MAX_RING_FILES} may:"
            yield text + describe_ring(calls, ring)
    for ring in rings(includes):
        yield f"{len(ring)} folders include each other in a ring:" + describe_ring(includes, ring)
    for user, used in sorted((a, b) for a in includes for b in includes[a]):
        if user.is_relative_to(EXEMPT) or used.is_relative_to(PUBLIC):
            continue
        for folder, others in FORBIDDEN.items():
            for other in others:
                if user.is_relative_to(folder) and used.is_relative_to(other):
                    yield f"{folder} may not include {other}:" + describe_edge(includes, user, used)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    sys.exit("\n".join(findings(Path(sys.argv[1]).resolve(), Path(sys.argv[2]))) or 0)
