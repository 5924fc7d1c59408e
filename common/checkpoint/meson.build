common_sources += files(
  'checkpoint.c',
  'claim.c',
  'directory.c',
  'file.c',
  'index.c',
  'manifest.c',
  'safetensors.c',
  'saved_key.c',
)
