"""What a worker process runs for a function given to the harness: worker_main.py JOB_FOLDER."""

import json
import pickle
import sys
from pathlib import Path

import pskv


def main(folder):
    sys.path += json.loads((folder / "path.json").read_text())
    function, store_options = pickle.loads((folder / "worker.pickle").read_bytes())
    with pskv.create(**store_options) as kv:
        result = function(kv)
        (folder / f"result-{kv.rank}.pickle").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
