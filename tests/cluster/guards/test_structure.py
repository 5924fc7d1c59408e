"""`.ci/structure.py` finds what is planted in a small tree of sources."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / ".ci/structure.py"


def check(root, files):
    """Compiles the sources among {path: text}, and returns the script's complaints."""
    build, commands = root / "build", []
    build.mkdir()
    for name, text in {"common/base/clock.c": "int ticks;", **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
        if name.endswith(".c"):
            commands.append({"file": f"../{name}", "output": f"{len(commands)}.o"})
    for command in commands:
        subprocess.run(
            ["cc", "-c", command["file"], "-o", command["output"]], cwd=build, check=True
        )
    (build / "compile_commands.json").write_text(json.dumps(commands))
    done = subprocess.run([sys.executable, SCRIPT, root, build], capture_output=True, text=True)
    assert done.returncode == bool(done.stderr)
    return done.stderr.splitlines()


def ring(names):
    """Each file takes the address of the next one's function. start.c is outside the ring."""
    return {
        f"server/{name}.c": f"void *{other}(void); void *{name}(void) {{ return {other}; }}"
        for name, other in [*zip(names, names[1:] + names[0]), ("start", names[0])]
    }


def test_three_files_may_form_a_ring_and_includes_may_go_down(tmp_path):
    headers = {
        "worker/include/pskv.h": "",
        "common/base/error.h": '#include "pskv.h"\n#include <stdio.h>',
        "server/partition/order.h": '#include "common/base/error.h"',
        "server/dense/chunk.h": '#include "server/partition/order.h"',
        "worker/lib/driver/local.h": '#include "server/dense/chunk.h"',
    }
    assert check(tmp_path, ring("abc") | headers) == []


def test_a_ring_of_four_files_is_named_with_its_calls(tmp_path):
    assert check(tmp_path, ring("abcd")) == [
        "4 files call each other in a ring, and at most 3 may:",
        *(f"  server/{a}.c -> server/{b}.c: {b}" for a, b in ("ab", "bc", "cd", "da")),
    ]


def test_a_ring_of_folders_is_named_with_its_includes(tmp_path):
    headers = {
        "server/state.h": "",
        "server/service.h": '#include "server/table/rows.h"',
        "server/table/rows.h": '#include "../state.h"',
    }
    assert check(tmp_path, headers) == [
        "2 folders include each other in a ring:",
        "  server -> server/table: service.h includes rows.h",
        "  server/table -> server: rows.h includes state.h",
    ]


@pytest.mark.parametrize(
    ("user", "used", "rule"),
    [
        ("common/net", "worker/lib", "common may not include worker"),
        ("scheduler", "server/table", "scheduler may not include server"),
        ("worker/lib/core", "scheduler", "worker may not include scheduler"),
        ("server/partition", "server/dense", "server/partition may not include server/dense"),
    ],
)
def test_an_include_in_the_wrong_direction_is_named(tmp_path, user, used, rule):
    headers = {f"{user}/a.h": f'#include "{used}/b.h"', f"{used}/b.h": ""}
    assert check(tmp_path, headers) == [f"{rule}:", f"  {user} -> {used}: a.h includes b.h"]
