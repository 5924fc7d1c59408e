launch_sources = files(
  'pskv_launch/__init__.py',
  'pskv_launch/__main__.py',
  'pskv_launch/accelerator.py',
  'pskv_launch/agent.py',
  'pskv_launch/channel.py',
  'pskv_launch/cli.py',
  'pskv_launch/console.py',
  'pskv_launch/engine.py',
  'pskv_launch/errors.py',
  'pskv_launch/fleet.py',
  'pskv_launch/hosts.py',
  'pskv_launch/job.py',
  'pskv_launch/machine.py',
  'pskv_launch/meeting.py',
  'pskv_launch/network.py',
  'pskv_launch/options.py',
  'pskv_launch/outcome.py',
  'pskv_launch/plan.py',
  'pskv_launch/reaper.py',
  'pskv_launch/recovery.py',
  'pskv_launch/ssh.py',
  'pskv_launch/startup.py',
  'pskv_launch/task.py',
  'pskv_launch/torchrun.py',
)

if get_option('python') != ''
  # The wheel's console entry point takes the stub's place, and names the right interpreter.
  python.install_sources(launch_sources, subdir: 'pskv_launch', pure: false)
else
  install_data(launch_sources, install_dir: get_option('datadir') / 'pskv' / 'pskv_launch')
  install_data('templates/job.sbatch', 'templates/kubernetes.yaml',
    install_dir: get_option('datadir') / 'pskv' / 'templates')

  # The stub finds the package by a relative path, so that the prefix can be moved.
  package_parent = get_option('datadir') / 'pskv'
  if get_option('bindir').startswith('/')
    package_parent = get_option('prefix') / package_parent
  else
    foreach folder : get_option('bindir').split('/')
      package_parent = '..' / package_parent
    endforeach
  endif
  configure_file(input: 'pskv-launch', output: 'pskv-launch',
    configuration: {'PACKAGE_PARENT': package_parent},
    install_dir: get_option('bindir'), install_mode: 'rwxr-xr-x')
endif
