executable('wire-floor', 'wire_floor.c', dependencies: common)
