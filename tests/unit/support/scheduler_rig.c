#include "tests/unit/support/scheduler_rig.h"

#include "common/base/memory.h"
#include "common/model/optimizer.h"
#include "scheduler/journal/journal.h"
#include "scheduler/monitor/monitor.h"

#define JOB_ID 1

static void hear(rig_node *node, const pskv_message *message)
{
    pskv_control control;
    if (!pskv_control_decode(message, &control))
        return;
    node->heard = PSKV_MAX(node->heard, control.number);
    if (control.type == PSKV_WELCOME) {
        node->join.job_id = control.welcome.job_id;
        node->master_port = control.welcome.master_port;
    }
    if (control.type == PSKV_KEY_DENIED || control.type == PSKV_REFUSE || control.type == PSKV_END)
        node->outcome = control.outcome;
    if (control.type == PSKV_KEY_RESERVED)
        node->outcome = control.outcome;
    node->num_keys_placed += control.type == PSKV_KEY_UPLOAD;
    node->num_reserved += control.type == PSKV_KEY_RESERVED && control.outcome.status == PSKV_OK;
    if (control.type == PSKV_BEAT)
        node->must_wait_longer = control.report.blocked;
    if (control.type == PSKV_ALLOT) {
        node->unanswered = control.number;
        node->primary_bytes = control.allotment.primary_bytes;
    }
    if (control.type == PSKV_ASSIGN && control.assignment.duty == PSKV_DUTY_PRIMARY)
        node->led_without_room |= node->primary_bytes == 0;
    pskv_control_clear(&control);
}

static void deliver(scheduler_rig *rig)
{
    pskv_journal *journal = pskv_scheduler_journal(rig->scheduler);
    if (pskv_journal_begin_write(journal)) {
        if (!rig->write_entry || !rig->write_entry()) {
            pskv_slice entry = pskv_journal_entry(journal, false);
            pskv_slice_drop(&entry);
        }
        pskv_journal_end_write(journal, true);
    }
    pskv_messages messages = STAILQ_HEAD_INITIALIZER(messages);
    pskv_scheduler_flush(rig->scheduler, &messages);
    for (pskv_message *each; (each = pskv_messages_pop(&messages)); pskv_message_free(each))
        for (rig_node *node = rig->nodes; node < rig->nodes + RIG_NODES; node++)
            if (node->peer == each->peer)
                hear(node, each);
    for (size_t i = 0; i < RIG_NODES; i++) {
        rig_node *node = &rig->nodes[i];
        pskv_allotted answer = {node->unanswered, node->table_bytes};
        if (answer.number == 0 || node->is_slow)
            continue;
        node->unanswered = 0;
        rig_say(rig, i, (pskv_control){PSKV_ALLOTTED, .allotted = answer});
    }
}

void rig_say(scheduler_rig *rig, size_t node, pskv_control control)
{
    rig_node *from = &rig->nodes[node];
    control.number = pskv_control_is_numbered(control.type) ? ++from->sent : 0;
    control.acknowledged = from->heard;
    pskv_message *message = pskv_control_encode(&control, 0);
    if (from->peer)
        pskv_scheduler_receive(rig->scheduler, from->peer, message, NULL, rig->now_us);
    pskv_message_free(message);
    deliver(rig);
}

void rig_open(scheduler_rig *rig, pskv_settings settings)
{
    settings.chunk_bytes = 1024;
    settings.partitions_per_server = PSKV_MAX(settings.partitions_per_server, 1);
    settings.stall_s = 60;
    settings.replicas = PSKV_MAX(settings.replicas, 1);
    settings.log.level = PSKV_LOG_SILENT;
    settings.patience =
        (pskv_patience){RIG_BEAT_US, 30 * PSKV_SECOND, RIG_BEAT_US, 30 * PSKV_SECOND};
    *rig = (scheduler_rig){.settings = settings};
    rig->scheduler = pskv_scheduler_new(&settings, JOB_ID, (pskv_witness){0}, 0);
}

void rig_connect(scheduler_rig *rig, size_t node)
{
    rig->nodes[node].peer = ++rig->last_peer;
    rig->nodes[node].join.settled = rig->nodes[node].sent;
    rig_say(rig, node, (pskv_control){.type = PSKV_JOIN, .join = rig->nodes[node].join});
}

void rig_spawn(scheduler_rig *rig, size_t node)
{
    uint32_t workers = (uint32_t)rig->settings.num_workers;
    uint32_t servers = (uint32_t)rig->settings.num_servers;
    pskv_join join = {PSKV_OBSERVER, PSKV_NO_RANK, rig->last_peer + 1, .host = "h"};
    if (node < workers + servers) {
        join.role = node < workers ? PSKV_WORKER : PSKV_SERVER;
        join.rank = (uint32_t)(node < workers ? node : node - workers);
    }
    join.num_workers = workers;
    join.num_servers = servers;
    join.beat_us = RIG_BEAT_US;
    join.memory_bytes = RIG_MEMORY_BYTES * (uint64_t)rig->settings.replicas;
    rig->nodes[node] = (rig_node){.join = join};
    rig_connect(rig, node);
}

void rig_kill(scheduler_rig *rig, size_t node)
{
    rig_say(rig, node, (pskv_control){PSKV_FAIL, .outcome = {PSKV_ERR_JOB_FAILED, "was killed"}});
    rig->nodes[node].peer = 0;
}

void rig_serve(scheduler_rig *rig)
{
    const pskv_partition_map *map = pskv_scheduler_monitor(rig->scheduler)->partitions;
    for (uint32_t partition = 0; partition < map->num_partitions; partition++) {
        const pskv_holding *holding = &map->holdings[partition];
        pskv_serving report = {partition, holding->epoch, .roster = map->job->roster.number};
        report.backing = holding->backup == PSKV_NO_RANK ? PSKV_BACKING_NONE : PSKV_BACKING_WHOLE;
        rig_say(rig, map->job->num_workers + holding->primary,
                (pskv_control){PSKV_SERVING, .serving = report});
    }
}

void rig_start(scheduler_rig *rig)
{
    const pskv_job *job = pskv_scheduler_monitor(rig->scheduler)->job;
    for (size_t node = 0; node < job->num_nodes; node++)
        rig_spawn(rig, node);
    rig_serve(rig);
    for (size_t worker = 0; worker < job->num_workers; worker++)
        rig_say(rig, worker, (pskv_control){.type = PSKV_READY});
}

void rig_meet(scheduler_rig *rig, size_t worker, pskv_collective kind)
{
    rig_say(rig, worker, (pskv_control){PSKV_ENTER, .collective = kind});
    rig_say(rig, worker, (pskv_control){.type = PSKV_ARRIVE});
}

static void init(scheduler_rig *rig, size_t worker, pskv_key_spec spec)
{
    spec.dtype = PSKV_FLOAT32;
    spec.ndim = 1;
    spec.mode = PSKV_MODE_SYNC;
    pskv_optimizer_import(NULL, &spec.optimizer, NULL);
    rig->nodes[worker].outcome = (pskv_error){0};
    rig_say(rig, worker, (pskv_control){.type = PSKV_KEY_INIT, .query = 1, .spec = spec});
}

void rig_init(scheduler_rig *rig, size_t worker, const char *name, uint64_t bytes)
{
    init(rig, worker, (pskv_key_spec){.name = (char *)name, .shape = {bytes / sizeof(float)}});
}

void rig_init_table(scheduler_rig *rig, size_t worker, const char *name, uint64_t rows, size_t dim)
{
    init(rig, worker,
         (pskv_key_spec){.name = (char *)name, .shape = {dim}, .table = true, .rows = rows});
}

void rig_wait(scheduler_rig *rig, uint64_t span_us)
{
    for (uint64_t end_us = rig->now_us + span_us; rig->now_us < end_us;) {
        rig->now_us += RIG_BEAT_US;
        for (size_t node = 0; node < RIG_NODES; node++)
            if (rig->nodes[node].peer)
                rig_say(rig, node, (pskv_control){PSKV_BEAT, .report = rig->nodes[node].report});
        pskv_scheduler_tick(rig->scheduler, rig->now_us);
        deliver(rig);
    }
}
