project('pskv',
  version: '0.2.0',
  meson_version: '>=0.61',
  default_options: ['c_std=c11', 'warning_level=2', 'buildtype=debugoptimized'])

if get_option('python') != ''
  python = import('python').find_installation(get_option('python'))
endif

# Names all that is missing at once, in the last lines of the output, by Debian's packages.
fs = import('fs')
has_compiler = add_languages('c', native: false, required: false)
missing = []
foreach line : fs.read('launch/libraries.txt').strip().split('\n')
  if line.startswith('#')
    continue
  endif
  package = line.split()[0]
  names = line.replace(package + ' ', '').split()
  # The other methods need a compiler.
  if not dependency(names, method: has_compiler ? 'auto' : 'pkg-config', required: false).found()
    missing += package
  endif
endforeach
if missing.length() > 0 and not find_program('pkg-config', required: false).found()
  missing += 'pkg-config'
endif
if not has_compiler
  missing += ['gcc', 'libc6-dev']
endif
if get_option('python') != '' and not fs.exists(python.get_variable('INCLUDEPY') / 'Python.h')
  missing += 'python@0@-dev'.format(python.language_version())
endif
if missing.length() > 0
  error('pskv cannot be built without these packages. On Debian and Ubuntu, run:\n\n' +
        '    sudo apt-get install ' + ' '.join(missing))
endif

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

includes = include_directories('.', 'worker/include')

subdir('common')
subdir('scheduler')
subdir('server')
subdir('worker')
subdir('launch')
if get_option('tests')
  subdir('tests')
endif
