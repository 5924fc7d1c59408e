cunit = dependency('cunit')
unit_main = static_library('unit-main', 'support/main.c', include_directories: includes,
                           dependencies: cunit)

net_rig = declare_dependency(dependencies: common, link_with: static_library(
  'net-rig', 'support/net_rig.c', include_directories: includes, dependencies: cunit))

# The fuzz targets use these too.
server_rig = declare_dependency(sources: files('support/server_rig.c'), dependencies: server_core)
scheduler_rig = declare_dependency(sources: files('support/scheduler_rig.c'), dependencies: scheduler_core)

# SUBJECT/test_NAME.c, in alphabetical order, and what each links.
unit_tests = {
  'checkpoint/chain': [common],
  'checkpoint/json_walk': [common],
  'checkpoint/merge': [common],
  'common/half_rows': [common],
  'common/kernels': [common],
  'common/map': [common],
  'common/optimizer': [common],
  'common/row_kernels': [common],
  'common/settings': [common],
  'common/thread_pool': [common],
  'common/wire': [common],
  'data/reader': [worker_data],
  'data/shards': [worker_data],
  'net/accepting': [net_rig],
  'net/bundle': [net_rig],
  'net/frames': [net_rig],
  'net/lending': [net_rig],
  'net/name_lookup': [net_rig],
  'net/pipeline': [net_rig],
  'net/process': [net_rig],
  'net/security': [net_rig],
  'net/sessions': [net_rig],
  'net/shared': [net_rig],
  'scheduler/allotments': [scheduler_rig],
  'scheduler/diagnosis': [scheduler_core],
  'scheduler/diagnosis_history': [scheduler_rig],
  'scheduler/joining': [scheduler_rig],
  'scheduler/placement': [scheduler_core],
  'scheduler/recovery': [scheduler_rig],
  'server/batches': [server_rig],
  'server/budget': [server_rig],
  'server/candidates': [server_core],
  'server/deferral': [server_rig],
  'server/index': [server_core],
  'server/spare_rounds': [server_core],
  'server/life': [server_core],
  'server/partition': [server_rig],
  'server/replica': [server_rig],
  'server/resolve': [server_core],
  'server/rooms': [server_rig],
  'server/totals': [server_rig],
  'server/rows': [server_core],
  'server/turns': [server_rig],
  'server/update': [server_core],
  'server/update_limits': [server_core],
  'server/update_rules': [server_core],
  'worker/bandwidth_probe': [worker_core],
  'worker/links': [worker_core],
  'worker/lookups': [worker_static],
  'worker/send_queue': [worker_core],
  'worker/tickets': [worker_static],
  'worker/window': [worker_core],
  'worker/workload': [cli_models, worker_static],
}
foreach path, needs : unit_tests
  name = path.split('/')[1]
  test(name, executable('test_' + name, path.replace('/', '/test_') + '.c', link_with: unit_main,
                        dependencies: needs + [cunit]),
       suite: 'unit', timeout: 120)
endforeach

settings_page = executable('settings-page', 'common/settings_page.c',
                           dependencies: [common, libm])
settings_md = files('../../docs/settings.md')
test('settings_page', settings_page, args: ['check', settings_md], suite: 'unit')
run_target('settings-page', command: [settings_page, 'write', settings_md])
