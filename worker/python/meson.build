python.extension_module('_core',
  'extension/arguments.c',
  'extension/batch.c',
  'extension/call.c',
  'extension/exit.c',
  'extension/module.c',
  'extension/request.c',
  'extension/store.c',
  include_directories: includes,
  dependencies: python.dependency(include_type: 'system'),
  link_with: libpskv,
  # libpskv is installed beside it. Older meson-python packs the file as built, so both are set.
  build_rpath: '$ORIGIN',
  install_rpath: '$ORIGIN',
  # Python's own symbols are found at import.
  override_options: ['b_lundef=false'],
  subdir: 'pskv',
  install: true)

python.install_sources(
  'pskv/__init__.py',
  'pskv/_arguments.py',
  'pskv/_arrays.py',
  'pskv/_core.pyi',
  'pskv/_errors.py',
  'pskv/_failure.py',
  'pskv/_optimizers.py',
  'pskv/_store.py',
  'pskv/_ticket.py',
  'pskv/py.typed',
  subdir: 'pskv',
  pure: false)
