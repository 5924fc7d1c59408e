interposed = []
foreach name : ['scheduler_new', 'scheduler_receive', 'server_new', 'server_receive']
  interposed += '-Wl,--wrap=pskv_' + name
endforeach
recording = declare_dependency(sources: files('recording.c'), link_args: interposed)

# NAME.c, and what else it needs. Only tests/fuzz/run links them, which takes clang.
foreach name, more : {
  'checkpoint': declare_dependency(sources: export_sources),
  'cores': [recording, server_rig],
  'framing': dependency('libzmq'),
  'reader': [],
  'replica': [recording, server_rig],
  'state': [scheduler_rig, declare_dependency(sources: files('../../scheduler/journal/state_file.c'))],
  'wire': [],
}
  executable(name, name + '.c', dependencies: [worker_static, more], build_by_default: false,
             link_args: '-fsanitize=fuzzer')
endforeach
