sed = find_program('sed')
# See pace.h.
small_bursts = custom_target(
  input: meson.project_source_root() / 'server/replica/primary.c', output: 'small-bursts.c',
  capture: true,
  command: [sed, '-e', 's/< BURST_BYTES/< (sim_copies_slowly ? 1 : BURST_BYTES)/',
            '-e', '1i #include "tests/sim/pace.h"', '@INPUT@'])
sim_library = static_library('sim', 'actor.c', 'copies.c', 'courier.c', 'life.c', 'main.c',
                             'mishap.c', 'network.c', 'observer.c', 'pace.c', 'process.c',
                             'request.c', 'restorer.c', 'saved_table.c', 'saver.c', 'script.c',
                             'sighting.c', 'survey.c', 'table_call.c', 'world.c', small_bursts,
                             dependencies: common)
sim_needs = [worker_core, scheduler_core, server_core,
             declare_dependency(link_args: ['-Wl,--wrap=pskv_rows_write_copy',
                                            '-Wl,--wrap=pskv_expiry_keep_pace'])]
test('sim', executable('sim', link_whole: sim_library, dependencies: sim_needs), suite: 'sim',
     timeout: 600)

# The same with a fault planted in one file, which the simulation must catch. Each has that file,
# the edits that sed makes to it, and the wrong result that must be reported; and perhaps a flag.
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
  'read of two versions': ['worker/lib/core/one_version.c', 's/found->lowest == found->highest/true/',
                           'the observer'],
  'parked answer in a restore': ['server/partition/parked.c',
                                 's/partition->account.restoring/false/', 'the observer'],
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
  'late request on a table': ['server/partition/request.c', 's/if (newer_by < 0)/if (false)/',
                              'at times', '--life'],
  'repeated command': ['server/partition/command.c', 's/!is_repeat ||/true || &/', 'at times',
                       '--life'],
  'repeated pull that creates': ['server/partition/request.c', 's/|= PSKV_PIECE_PEEK/|= 0/',
                                 'at times', '--life'],
  'late expiry': ['server/table/candidates.c', 's/moment_at(self, now)/moment_at(self, now - 1)/',
                  'candidates', '--life'],
  'gap in a scan': ['server/table/read.c', 's/row.id >= cursor.id/row.id > cursor.id/',
                    'misses row', '--life'],
  'restore without ages': ['server/table/saved_rows.c', 's/row), mark->stamp)/row), 0)/',
                           'at times', '--life'],
  'backup without candidates': ['server/table/candidate_copy.c',
                                's/left = self->shards ?/left = false ?/', 'the backup', '--life'],
  'backup without the version': ['server/table/copy.c', '/&store->version/d', 'the backup',
                                 '--life'],
  'backup without a moved row': ['server/table/rows.c', '/note_change(store, to)/d', 'the backup',
                                 '--life'],
  'backup that keeps expired rows': ['server/snapshot/checkpoint_service.c',
                                     's/!store ||/partition->account.is_backup || &/', 'the backup',
                                     '--life'],
}
foreach name, fault : faults
  program = 'sim-' + name.replace(' ', '-')
  faulty = custom_target(input: meson.project_source_root() / fault[0], output: program + '.c',
                         capture: true, command: [sed, '-e', fault[1], '@INPUT@'])
  test('sim notices a ' + name, find_program('expect-wrong-result'), suite: 'sim', timeout: 600,
       args: [executable(program, faulty, link_whole: sim_library, dependencies: sim_needs),
              fault[2], fault.get(3, '')])
endforeach
