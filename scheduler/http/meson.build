dashboard = custom_target('dashboard',
  input: files(
    'dashboard/app.js',
    'dashboard/chart.js',
    'dashboard/dom.js',
    'dashboard/format.js',
    'dashboard/icon.svg',
    'dashboard/index.html',
    'dashboard/keys.js',
    'dashboard/nodes.js',
    'dashboard/overview.js',
    'dashboard/replicas.js',
    'dashboard/style.css',
    'dashboard/tables.js',
  ),
  output: 'assets.c',
  command: [find_program('embed.py'), '@OUTPUT@', '@INPUT@'])

# Only the program has these: libpskv links the scheduler's core, and must not need libmicrohttpd.
scheduler_http = declare_dependency(
  sources: [dashboard, files('documents.c', 'fetch.c', 'gate.c', 'http.c', 'json.c',
                             'metrics.c', 'peer_user.c', 'routes.c')],
  dependencies: dependency('libmicrohttpd', version: '>=0.9.71'))
