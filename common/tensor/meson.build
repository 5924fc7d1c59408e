common_sources += files('compression.c', 'kernels.c', 'step.c')

# Each instruction set and the flags that enable it. kernels.c has the matching run-time checks.
kernel_sets = {'portable': []}
if host_machine.cpu_family() == 'x86_64'
  kernel_sets += {
    'avx2': ['-mavx2', '-mf16c'],
    'avx512': ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl', '-mf16c',
               '-mprefer-vector-width=512'],
  }
elif host_machine.cpu_family() == 'aarch64'
  kernel_sets += {'neon': ['-DPSKV_SET_NEON']}
endif

# Without traps the compiler may compute both sides of a choice, which changes no result. Clang
# warns of every hinted loop that a sanitizer keeps it from vectorising.
kernel_args = ['-fno-trapping-math'] + cc.get_supported_arguments('-Wno-pass-failed')
foreach set_name, set_args : kernel_sets
  common_parts += static_library(
    'pskv-loops-' + set_name, 'loops/float32.c', 'loops/float64.c', 'loops/half.c',
    'loops/normal.c', 'loops/set.c', 'loops/two_bit.c',
    c_args: kernel_args + set_args + ['-DPSKV_SET=' + set_name,
                                      '-DPSKV_SET_NAME="@0@"'.format(set_name)],
    include_directories: includes, override_options: ['optimization=3'], pic: true)
endforeach
