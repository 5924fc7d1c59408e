interposed = []
foreach name : ['scheduler_new', 'scheduler_receive', 'partition_new', 'partition_receive']
  interposed += '-Wl,--wrap=pskv_' + name
endforeach

# NAME.c, and its other sources. Only tests/fuzz/run links them, which takes clang.
foreach name, more : {
  'checkpoint': files('../../worker/cli/export.c'),
  'cores': [],
  'reader': [],
  'wire': [],
}
  executable(name, name + '.c', more, dependencies: worker_static, build_by_default: false,
             link_args: ['-fsanitize=fuzzer'] + (name == 'cores' ? interposed : []))
endforeach
