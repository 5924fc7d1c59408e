scheduler_core_sources = files(
  'collective.c',
  'deadlock.c',
  'liveness.c',
  'membership.c',
  'placement.c',
  'registry.c',
  'scheduler.c',
)
scheduler_core = declare_dependency(
  link_with: static_library('pskv-scheduler-core', scheduler_core_sources, dependencies: common,
                            pic: true),
  dependencies: common)

executable('pskv-scheduler', 'events.c', 'main.c', dependencies: [scheduler_core, jansson],
           install: true)
