subdir('unit')
subdir('sim')
subdir('bench')
subdir('fuzz')
