#!/usr/bin/env python3
"""Usage: embed.py OUTPUT FILE...   Writes the C source of the table in assets.h."""

import sys
from pathlib import Path

TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


def main(output: str, *names: str) -> None:
    lines = ['#include "scheduler/http/assets.h"']
    rows = []
    for number, path in enumerate(map(Path, names)):
        data = path.read_bytes()
        lines.append(f"static const unsigned char file_{number}[] = {{")
        lines += [",".join(map(str, data[at : at + 32])) + "," for at in range(0, len(data), 32)]
        lines.append("};")
        kind = f"{TYPES[path.suffix]}; charset=utf-8"
        rows.append(f'{{"{path.name}", "{kind}", file_{number}, {len(data)}}},')
    lines += ["const pskv_asset pskv_assets[] = {", *rows, "{0}};", ""]
    Path(output).write_text("\n".join(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
