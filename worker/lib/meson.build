worker_core_sources = files(
  'core/account.c',
  'core/call.c',
  'core/client.c',
  'core/contact.c',
  'core/dither.c',
  'core/errand.c',
  'core/feedback.c',
  'core/gauge.c',
  'core/keys.c',
  'core/link.c',
  'core/op.c',
  'core/plan.c',
  'core/report.c',
  'core/rules.c',
  'core/runs.c',
  'core/sitting.c',
  'core/spans.c',
  'core/transfer.c',
  'core/window.c',
)
worker_api_sources = files(
  'api_collective.c',
  'api_keys.c',
  'api_memory.c',
  'api_store.c',
  'api_tables.c',
  'api_transfer.c',
  'checkpoint/errands.c',
  'checkpoint/loader.c',
  'checkpoint/matching.c',
  'checkpoint/reading.c',
  'checkpoint/request.c',
  'checkpoint/residuals.c',
  'checkpoint/restore.c',
  'checkpoint/save.c',
  'joined.c',
  'checkpoint/tensors.c',
  'checkpoint/workers_part.c',
  'local.c',
  'remote.c',
  'store.c',
)
worker_needs = [common, scheduler_core, server_core, worker_data]

worker_core = declare_dependency(
  link_with: static_library('pskv-worker-core', worker_core_sources, dependencies: common,
                            pic: true),
  dependencies: common)
worker_api = static_library('pskv-worker-api', worker_api_sources, dependencies: common, pic: true)
worker_static = declare_dependency(link_with: worker_api,
                                   dependencies: [worker_core] + worker_needs)

if get_option('python') != ''
  where = {'install_dir': python.get_install_dir(pure: false) / 'pskv'}
else
  where = {'soversion': 0}
endif
libpskv = shared_library('pskv',
  link_whole: worker_api,
  dependencies: [worker_core] + worker_needs,
  # Its fork handlers cannot be taken back, so it must stay loaded.
  link_args: ['-Wl,-z,nodelete', '-Wl,--undefined=pskv_optimizer_defaults'],
  install: true,
  kwargs: where)
pskv_dep = declare_dependency(link_with: libpskv,
                              include_directories: include_directories('../include'))
meson.override_dependency('pskv', pskv_dep)

if get_option('python') == ''
  install_subdir('../include', install_dir: get_option('includedir'), strip_directory: true)
  import('pkgconfig').generate(name: 'pskv', description: 'The worker library of pskv',
                               libraries: ['-L${libdir}', '-lpskv'])
endif
