worker_core_sources = files(
  'core/bandwidth_probe.c',
  'core/call.c',
  'core/checkpoint_op.c',
  'core/client.c',
  'core/client_calls.c',
  'core/client_links.c',
  'core/client_serving.c',
  'core/collective.c',
  'core/command.c',
  'core/declare.c',
  'core/dither.c',
  'core/exchange.c',
  'core/feedback.c',
  'core/key_queue.c',
  'core/known_keys.c',
  'core/link.c',
  'core/link_health.c',
  'core/one_version.c',
  'core/report.c',
  'core/row_batch.c',
  'core/rules.c',
  'core/send_queue.c',
  'core/served.c',
  'core/sit_out.c',
  'core/spans.c',
  'core/traffic.c',
  'core/transfer.c',
  'core/wait_time.c',
  'core/watch.c',
  'core/window.c',
  'rows/gradient.c',
  'rows/lookup.c',
  'rows/pooling.c',
  'rows/sum.c',
  'rows/wide_rows.c',
)
worker_api_sources = files(
  'api/checkpoints.c',
  'api/collective.c',
  'api/given_rows.c',
  'api/keys.c',
  'api/memory.c',
  'api/rows.c',
  'api/serve.c',
  'api/snapshot.c',
  'api/store.c',
  'api/tables.c',
  'api/tickets.c',
  'api/transfer.c',
  'api/wait_version.c',
  'checkpoint/background.c',
  'checkpoint/checkpoint_ops.c',
  'checkpoint/describing.c',
  'checkpoint/feeder.c',
  'checkpoint/loading.c',
  'checkpoint/matching.c',
  'checkpoint/parts.c',
  'checkpoint/reading.c',
  'checkpoint/request.c',
  'checkpoint/residuals.c',
  'checkpoint/restore.c',
  'checkpoint/save.c',
  'checkpoint/tensors.c',
  'checkpoint/workers_part.c',
  'driver/joined.c',
  'driver/local.c',
  'driver/remote.c',
  'driver/store.c',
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
  link_args: ['-Wl,-z,nodelete', '-Wl,--undefined=pskv_optimizer_defaults',
              '-Wl,--undefined=pskv_lookup_pool'],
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
