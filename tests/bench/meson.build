executable('wire-floor', 'wire_floor.c', dependencies: common)
executable('echo-floor', 'echo_floor.c', dependencies: common)
crowd = executable('crowd', 'crowd.c', dependencies: [worker_core, scheduler_core, server_core])
test('crowd', crowd, args: ['--workers', '32'], suite: 'sim')
