openblas = dependency('openblas')

# What needs no store, so that the unit tests can link it alone.
cli_models = declare_dependency(
  link_with: static_library('pskv-models', 'network.c', 'row_workload.c', 'workload.c',
                            dependencies: [common, openblas], c_args: '-ftree-vectorize'),
  dependencies: [common, openblas])

cli_sources = files(
  'bench.c',
  'bookmark.c',
  'checkpoint.c',
  'course.c',
  'examples.c',
  'export.c',
  'feature_list.c',
  'job.c',
  'main.c',
  'model_file.c',
  'output.c',
  'progress.c',
  'reader_flags.c',
  'shard.c',
  'sparse/categories.c',
  'sparse/evaluation.c',
  'sparse/feed.c',
  'sparse/input.c',
  'sparse/learner.c',
  'sparse/labels.c',
  'sparse/machine.c',
  'sparse/rehearsal.c',
  'sparse/survey.c',
  'sparse/train.c',
  'stop.c',
  'team.c',
  'train.c',
  'train_flags.c',
  'trainer.c',
)
executable('pskv-worker', cli_sources, dependencies: [worker_static, cli_models, jansson],
           c_args: '-ftree-vectorize', install: true)
