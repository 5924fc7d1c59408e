"""pskv-launch: starts a job's scheduler, servers and workers, and ends them together.

The launcher decides and prints. On each host, this one included, an agent starts the processes,
relays their output and kills all that is left when the launcher says so or disappears.

Its interface is the command line: these modules may change in any release.
"""

__version__ = "0.2.0"
