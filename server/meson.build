server_core_sources = files(
  'echo.c',
  'errand.c',
  'image.c',
  'keys.c',
  'load.c',
  'partition.c',
  'replica/fill.c',
  'replica/follower.c',
  'replica/leader.c',
  'replica/log.c',
  'replica/rows.c',
  'replica/snapshot.c',
  'roster.c',
  'round.c',
  'seat.c',
  'server.c',
  'survey.c',
  'table.c',
  'table/fill.c',
  'table/index.c',
  'table/rows.c',
  'table/sparse.c',
  'task.c',
  'update.c',
  'visit.c',
)
server_core = declare_dependency(
  link_with: static_library('pskv-server-core', server_core_sources, dependencies: common,
                            pic: true),
  dependencies: common)

executable('pskv-server', 'main.c', 'pool.c', 'service.c', dependencies: server_core,
           install: true)
