common_sources = files(
  'buffer.c',
  'cgroup.c',
  'clock.c',
  'error.c',
  'host.c',
  'id_set.c',
  'key.c',
  'key_difference.c',
  'key_layout.c',
  'log.c',
  'map.c',
  'member.c',
  'memory.c',
  'optimizer.c',
  'options.c',
  'program.c',
  'settings.c',
  'settings_table.c',
  'sized.c',
  'tether.c',
  'text.c',
  'thread.c',
)
# Libraries built with flags of their own.
common_parts = []

subdir('checkpoint')
subdir('net')
subdir('tensor')
subdir('wire')

common_needs = [threads, libm, zmq, msgpack, openssl, jansson]
common = declare_dependency(
  link_with: static_library('pskv-common', common_sources, link_whole: common_parts,
                            include_directories: includes, dependencies: common_needs, pic: true),
  include_directories: includes,
  dependencies: common_needs)
