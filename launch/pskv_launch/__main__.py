"""`python -m pskv_launch` is pskv-launch."""

import sys

from .cli import main

sys.exit(main())
