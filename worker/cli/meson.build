openblas = dependency('openblas')

# What needs no store, so that the unit tests can link it alone.
cli_models = declare_dependency(
  link_with: static_library('pskv-models', 'bench/row_workload.c', 'bench/workload.c',
                            'train/dense/network.c', dependencies: [common, openblas],
                            c_args: '-ftree-vectorize'),
  dependencies: [common, openblas])

# The fuzzer of checkpoints builds these too.
export_sources = files('checkpoint/export.c', 'checkpoint/export_header.c', 'checkpoint/id_sort.c',
                       'checkpoint/live_rows.c', 'checkpoint/row_copy.c', 'checkpoint/sorted_table.c')

cli_sources = export_sources + files(
  'bench.c',
  'checkpoint.c',
  'main.c',
  'serve.c',
  'shard.c',
  'train.c',
  'common/job.c',
  'common/reader_flags.c',
  'common/whole_file.c',
  'common/worker_group.c',
  'train/features.c',
  'train/flags.c',
  'train/model_writer.c',
  'train/output.c',
  'train/progress.c',
  'train/resume_state.c',
  'train/stop.c',
  'train/train_loop.c',
  'train/dense/examples.c',
  'train/dense/model_file.c',
  'train/dense/train.c',
  'train/dense/trainer.c',
  'train/sparse/categories.c',
  'train/sparse/evaluation.c',
  'train/sparse/feed.c',
  'train/sparse/first_pass.c',
  'train/sparse/fm.c',
  'train/sparse/input.c',
  'train/sparse/labels.c',
  'train/sparse/learner.c',
  'train/sparse/model_file.c',
  'train/sparse/rehearsal.c',
  'train/sparse/train.c',
)
executable('pskv-worker', cli_sources, dependencies: [worker_static, cli_models, jansson],
           c_args: '-ftree-vectorize', install: true)
