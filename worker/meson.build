subdir('data')
subdir('lib')
subdir('cli')
if get_option('python') != ''
  subdir('python')
endif
