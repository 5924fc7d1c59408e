project('pskv', 'c',
  version: '0.2.0',
  meson_version: '>=0.61',
  default_options: ['c_std=c11', 'warning_level=2', 'buildtype=debugoptimized'])

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE',
  # Fused multiply-add rounds differently, and results must not depend on the processor.
  '-ffp-contract=off',
  '-fno-math-errno',
  '-fvisibility=hidden',
  cc.get_supported_arguments('-Wshadow', '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wvla',
                             '-Wno-format-truncation'),
  language: 'c')

threads = dependency('threads')
libm = cc.find_library('m', required: false)
zmq = dependency('libzmq', version: '>=4.3')
msgpack = dependency('msgpack-c', 'msgpack')
openssl = dependency('openssl', version: '>=3.0')
jansson = dependency('jansson')
zlib = dependency('zlib')

if get_option('python') != ''
  python = import('python').find_installation(get_option('python'))
endif

includes = include_directories('.', 'worker/include')

subdir('common')
subdir('scheduler')
subdir('server')
subdir('worker')
subdir('launch')
if get_option('tests')
  subdir('tests')
endif
