"""What compiled programs rely on: libpskv's symbols, and the headers' types and numbers.

abi.txt records them. After adding to the headers, write it again:

    build/venv/bin/python tests/cluster/guards/test_abi.py

Lines may only be added, and a struct that starts with its size may grow past its old size
(not into its padding). Any other change breaks the programs that were built against a release.
"""

import re
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest

import pskv

RECORD = Path(__file__).with_name("abi.txt")
INCLUDE = Path(__file__).parents[3] / "worker/include"


def declarations(include):
    text = "".join(path.read_text() for path in sorted(include.glob("*.h")))
    return " ".join(re.sub(r"(?sm)/\*.*?\*/|^#[^\n]*", "", text).split())


def functions(include):
    """Each one's type, by its name."""
    found = re.findall(r"PSKV_API ([^(]*?)(\w+)\((.*?)\);", declarations(include))
    return {
        name: result + "(" + re.sub(r" ?\b(?!void\b)\w+(?=,|$)", "", parameters.strip()) + ")"
        for result, name, parameters in found
    }


def fields(body):
    """The name of each, and its type as written."""
    for member in filter(None, map(str.strip, body.split(";"))):
        if pointer := re.fullmatch(r"(.*\(\*)(\w+)(\).*)", member):
            yield pointer[2], pointer[1] + pointer[3]
            continue
        base, declarators = re.fullmatch(r"((?:const )?\w+) (.*)", member).groups()
        for declarator in declarators.split(", "):
            stars, name, extent = re.fullmatch(r"(.*?)(\w+)(\[.*\])?", declarator).groups("")
            yield name, f"{base} {stars}{extent}".strip()


def describe(include, folder):
    """The compiler gives the numbers."""
    text, prints = declarations(include), []
    for path in sorted(include.glob("*.h")):
        for name in re.findall(r"#define (PSKV_MAX_\w+)", path.read_text()):
            prints.append((f"limit {name} = %lld", name))
    for kind, body, name in re.findall(r"typedef (enum|struct) \w+ \{(.*?)\} (\w+);", text):
        prints.append((f"{kind} {name}: %lld bytes", f"sizeof({name})"))
        if kind == "enum":
            prints += [(f"{name} {each} = %lld", each) for each in re.findall(r"(\w+) =", body)]
        else:
            prints += [
                (f"{name}.{field}: {written} at %lld", f"offsetof({name}, {field})")
                for field, written in fields(body)
            ]
    calls = "".join(f'printf("{line}\\n", (long long){value});\n' for line, value in prints)
    source = f"#include <stdio.h>\n#include <pskv.h>\nint main(void) {{\n{calls}}}"
    compiler = ["cc", "-I", include, "-x", "c", "-", "-o", folder / "describe"]
    subprocess.run(compiler, input=source, text=True, check=True)
    return [
        *subprocess.check_output([folder / "describe"], text=True).splitlines(),
        *re.findall(r"typedef \w+ \w+(?=;)", text),
        *(f"{name}: {written}" for name, written in sorted(functions(include).items())),
    ]


@pytest.mark.skipif(struct.calcsize("P") != 8, reason="the record is of 64-bit hosts")
def test_the_headers_are_as_recorded(tmp_path):
    assert describe(INCLUDE, tmp_path) == RECORD.read_text().splitlines(), __doc__


def test_the_library_exports_the_headers_functions_and_nothing_else():
    [library] = Path(pskv.__file__).parent.glob("libpskv.so*")
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    assert {line.split()[-1] for line in symbols.splitlines()} == set(functions(INCLUDE))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("PSKV_ERR_DATA = 16", "PSKV_ERR_DATA = 26"),
        ("double beta1, beta2;", "double beta2, beta1;"),
        ("int32_t priority;", "float priority;"),
        ("int64_t timeout_ms", "int timeout_ms"),
        ("uint64_t pskv_ticket;", "uint32_t pskv_ticket;"),
    ],
)
def test_a_change_is_noticed(tmp_path, old, new):
    for path in INCLUDE.glob("*.h"):
        (tmp_path / path.name).write_text(path.read_text().replace(old, new))
    assert describe(tmp_path, tmp_path) != describe(INCLUDE, tmp_path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        RECORD.write_text("".join(f"{line}\n" for line in describe(INCLUDE, Path(scratch))))
