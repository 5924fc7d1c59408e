python.extension_module('_core',
  'extension/arguments.c',
  'extension/batch.c',
  'extension/block.c',
  'extension/call.c',
  'extension/collectives.c',
  'extension/dlpack.c',
  'extension/exit.c',
  'extension/keys.c',
  'extension/lookup.c',
  'extension/module.c',
  'extension/reader.c',
  'extension/request.c',
  'extension/store.c',
  'extension/store_type.c',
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

install_subdir('pskv',
  exclude_directories: ['__pycache__', '_parquet/__pycache__', 'torch/__pycache__'],
  install_dir: python.get_install_dir(pure: false))
