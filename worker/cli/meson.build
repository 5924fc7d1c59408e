openblas = dependency('openblas')

# What needs no store, so that the unit tests can link it alone.
cli_models = declare_dependency(
  link_with: static_library('pskv-models', 'network.c', 'workload.c',
                            dependencies: [common, openblas], c_args: '-ftree-vectorize'),
  dependencies: [common, openblas])

cli_sources = files(
  'bench.c',
  'examples.c',
  'job.c',
  'main.c',
  'model_file.c',
  'progress.c',
  'reader_flags.c',
  'shard.c',
  'train.c',
  'train_flags.c',
  'trainer.c',
)
executable('pskv-worker', cli_sources, dependencies: [worker_static, cli_models, jansson],
           c_args: '-ftree-vectorize', install: true)
