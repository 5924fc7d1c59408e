sim_library = static_library('sim', 'actor.c', 'main.c', 'mishap.c', 'network.c', 'process.c',
                             'request.c', 'saver.c', 'script.c', 'world.c', dependencies: common)
sim_needs = [worker_core, scheduler_core, server_core]
test('sim', executable('sim', link_whole: sim_library, dependencies: sim_needs), suite: 'sim',
     timeout: 600)

# The same with a server that takes a repeated push for a new one, which the simulation must catch.
forgetful_seat = custom_target(
  input: meson.project_source_root() / 'server/seat.c', output: 'forgetful_seat.c', capture: true,
  command: [find_program('sed'), '@INPUT@',
            '-e', '/bool repeat = /s/= /= key->spec.mode != PSKV_MODE_SYNC ? false : /',
            '-e', 's/piece->round > applied ||/false ||/'])
test('sim notices broken deduplication', find_program('expect-wrong-result'), suite: 'sim',
     args: executable('sim-forgetful', forgetful_seat, link_whole: sim_library,
                      dependencies: sim_needs),
     timeout: 600)
