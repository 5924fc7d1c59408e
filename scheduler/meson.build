scheduler_core_sources = files(
  'balance.c',
  'bottleneck.c',
  'collective.c',
  'deadlock.c',
  'deaths.c',
  'diagnosis.c',
  'history.c',
  'liveness.c',
  'membership.c',
  'memory.c',
  'partitions.c',
  'placement.c',
  'record.c',
  'recovery.c',
  'registry.c',
  'relay.c',
  'roster.c',
  'scheduler.c',
  'stall.c',
  'summary.c',
  'view.c',
  'waits.c',
)
scheduler_core = declare_dependency(
  link_with: static_library('pskv-scheduler-core', scheduler_core_sources, dependencies: common,
                            pic: true),
  dependencies: common)

subdir('http')

executable('pskv-scheduler', 'events.c', 'journal.c', 'json.c', 'main.c', 'status_command.c',
           dependencies: [scheduler_core, scheduler_http, jansson], install: true)
