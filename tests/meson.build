subdir('unit')
subdir('sim')
subdir('bench')
