executable('wire-floor', 'wire_floor.c', dependencies: common)
executable('crowd', 'crowd.c', dependencies: [worker_core, scheduler_core, server_core])
