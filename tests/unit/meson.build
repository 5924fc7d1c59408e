cunit = dependency('cunit')
unit_main = static_library('unit-main', 'main.c', include_directories: includes,
                           dependencies: cunit)

net_rig = declare_dependency(dependencies: common, link_with: static_library(
  'net-rig', 'net_rig.c', include_directories: includes, dependencies: cunit))

# The fuzz targets use these too.
replica_rig = declare_dependency(sources: files('replica_rig.c'), dependencies: server_core)
scheduler_rig = declare_dependency(sources: files('scheduler_rig.c'), dependencies: scheduler_core)

# test_NAME.c, in alphabetical order, and what each links.
unit_tests = {
  'convoy': [server_core],
  'diagnosis': [scheduler_core],
  'diagnosis_history': [scheduler_rig],
  'index': [server_core],
  'kernels': [common],
  'map': [common],
  'net': [net_rig],
  'net_bundle': [net_rig],
  'net_lending': [net_rig],
  'net_process': [net_rig],
  'net_security': [net_rig],
  'net_shared': [net_rig],
  'net_wire': [net_rig],
  'optimizer': [common],
  'partition': [server_core],
  'placement': [scheduler_core],
  'reader': [worker_data],
  'recovery': [scheduler_rig],
  'replica': [replica_rig],
  'settings': [common],
  'rows': [server_core],
  'runs': [worker_core],
  'shards': [worker_data],
  'update': [server_core],
  'gauge': [worker_core],
  'window': [worker_core],
  'wire': [common],
  'workload': [cli_models, worker_static],
}
foreach name, needs : unit_tests
  test(name, executable('test_' + name, 'test_' + name + '.c', link_with: unit_main,
                        dependencies: needs + [cunit]),
       suite: 'unit', timeout: 120)
endforeach

settings_page = executable('settings-page', 'settings_page.c', dependencies: [common, libm])
settings_md = files('../../docs/settings.md')
test('settings_page', settings_page, args: ['check', settings_md], suite: 'unit')
run_target('settings-page', command: [settings_page, 'write', settings_md])
