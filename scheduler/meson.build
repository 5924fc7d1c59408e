scheduler_core_sources = files(
  'job/job.c',
  'job/roster.c',
  'journal/hold.c',
  'journal/journal.c',
  'journal/recovery.c',
  'keys/placement.c',
  'keys/registry.c',
  'members/deaths.c',
  'members/liveness.c',
  'members/membership.c',
  'monitor/bottleneck.c',
  'monitor/diagnosis.c',
  'monitor/history.c',
  'monitor/stall.c',
  'monitor/summary.c',
  'monitor/view.c',
  'monitor/waits.c',
  'partitions/balance.c',
  'partitions/memory.c',
  'partitions/partitions.c',
  'scheduler.c',
  'sync/collective.c',
  'sync/deadlock.c',
  'sync/relay.c',
  'sync/serving.c',
)
scheduler_core = declare_dependency(
  link_with: static_library('pskv-scheduler-core', scheduler_core_sources, dependencies: common,
                            pic: true),
  dependencies: common)

subdir('http')

executable('pskv-scheduler', 'events.c', 'journal/state_file.c', 'main.c', 'port_command.c',
           'status_command.c', dependencies: [scheduler_core, scheduler_http, jansson], install: true)
