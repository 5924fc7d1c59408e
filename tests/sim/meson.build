sim_library = static_library('sim', 'actor.c', 'courier.c', 'main.c', 'mishap.c', 'network.c',
                             'observer.c', 'process.c', 'request.c', 'restorer.c', 'saver.c',
                             'script.c', 'world.c', dependencies: common)
sim_needs = [worker_core, scheduler_core, server_core]
test('sim', executable('sim', link_whole: sim_library, dependencies: sim_needs), suite: 'sim',
     timeout: 600)

# The same with a fault planted in one file, which the simulation must catch. Each has that file,
# the edits that sed makes to it, and the wrong result that must be reported.
faults = {
  'repeated push': ['server/partition/request.c',
                    '/bool repeat = /s/= /= key->spec.mode != PSKV_MODE_SYNC ? false : /;' +
                    's/piece->round > applied ||/false ||/', 'pushes of worker'],
  'reply over a logged push': ['server/replica/replica.c', 's/data, !replica->primary)/data, true)/',
                               'worker'],
  'pull before its push': ['worker/lib/core/row_batch.c',
                           's/first_pull = pushes - (pushes > 0)/first_pull = 0/', 'worker'],
  'misplaced answer': ['common/wire/message_builder.c',
                       's/1 + (uint32_t)(room.data - room.owner->data)/1/', 'worker'],
  'read in a restore': ['server/replica/replica.c', 's/observers_wait = .*/observers_wait = false;/',
                        'the observer'],
  'read across a restore': ['worker/lib/core/key_queue.c',
                            's/< call->last_restore/== 12345/',
                            'the observer'],
  'read from a replaced primary': ['server/replica/replica.c', 's/pskv_primary_confirm(/(void)(/',
                                   'the observer'],
  'forgotten rule': ['scheduler/keys/registry.c', 's/rule_was_set = true/rule_was_set = false/',
                     'pushes of worker'],
  'hidden restore': ['scheduler/sync/collective.c',
                     's/is_idle = is_in(self, worker, PSKV_RESTORE)/is_idle = false/',
                     'skipped its restore'],
  'skipped restore': ['scheduler/sync/collective.c',
                      's/skip_restores(self, false)/skip_restores(self, true)/',
                      'skipped its restore'],
}
foreach name, fault : faults
  program = 'sim-' + name.replace(' ', '-')
  faulty = custom_target(input: meson.project_source_root() / fault[0], output: program + '.c',
                         capture: true, command: [find_program('sed'), '-e', fault[1], '@INPUT@'])
  test('sim notices a ' + name, find_program('expect-wrong-result'), suite: 'sim', timeout: 600,
       args: [executable(program, faulty, link_whole: sim_library, dependencies: sim_needs),
              fault[2]])
endforeach
