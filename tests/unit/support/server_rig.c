#include "tests/unit/support/server_rig.h"

#include "common/base/error.h"
#include "common/model/optimizer.h"
#include "common/wire/message_builder.h"

/* Takes over `message`, which may be NULL. */
static void work(rig_server *server, pskv_message *message, uint64_t now_us, pskv_messages *sent)
{
    if (message && !pskv_server_failure(server->core))
        pskv_server_receive(server->core, RIG_PEER, message, now_us);
    pskv_message_free(message);
    for (pskv_task *task; !pskv_server_failure(server->core) &&
                          (task = pskv_server_next_task(server->core, now_us));) {
        pskv_partition *partition = task->copy->replica.partition;
        server->partitions[task->copy->partition] = partition;
        server->budget = partition->account.budget;
        task->work.run(&task->work);
        pskv_server_finish(server->core, task, now_us);
    }
    pskv_server_flush(server->core, sent);
}

void rig_to_primary(server_rig *rig, pskv_message *message)
{
    pskv_messages sent = STAILQ_HEAD_INITIALIZER(sent);
    work(&rig->primary, message, rig->now_us, &sent);
    for (pskv_message *each; (each = pskv_messages_pop(&sent));) {
        pskv_messages *queue = each->peer == RIG_PEER ? &rig->answers : &rig->log;
        if (each->peer == 0) /* for a worker that has no session here yet */
            pskv_message_free(each);
        else
            STAILQ_INSERT_TAIL(queue, each, link);
    }
    for (pskv_control news; pskv_server_next_report(rig->primary.core, &news);)
        if (news.type == PSKV_SERVING)
            rig->backing[news.serving.partition] = news.serving.backing;
}

void rig_to_backup(server_rig *rig, pskv_message *message)
{
    pskv_messages sent = STAILQ_HEAD_INITIALIZER(sent);
    work(&rig->backup, message, rig->now_us, &sent);
    for (pskv_message *each; (each = pskv_messages_pop(&sent));)
        rig_to_primary(rig, each);
}

void rig_follow(server_rig *rig)
{
    while (!STAILQ_EMPTY(&rig->log))
        rig_to_backup(rig, pskv_messages_pop(&rig->log));
}

static void begin_epoch(server_rig *rig, bool has_backup)
{
    pskv_assignment order = {0, ++rig->epoch, .duty = PSKV_DUTY_PRIMARY};
    order.backup = (pskv_route){.server = 1, .port = has_backup};
    for (; order.partition < rig->config.num_partitions; order.partition++)
        pskv_server_obey(rig->primary.core, &(pskv_control){PSKV_ASSIGN, .assignment = order});
    pskv_server_link(rig->primary.core, 1, has_backup);
    rig_to_primary(rig, NULL);
}

void rig_open(server_rig *rig, pskv_server_config config)
{
    config.job_id = config.job_id ? config.job_id : RIG_JOB_ID;
    config.num_servers = 2;
    config.num_partitions = PSKV_MAX(config.num_partitions, 1);
    config.patience_us = 1000 * PSKV_SECOND;
    config.kernels = pskv_kernels_select("auto");
    PSKV_ASSERT(config.num_partitions <= RIG_PARTITIONS);
    *rig = (server_rig){.primary.core = pskv_server_new(&config), .config = config};
    STAILQ_INIT(&rig->log);
    STAILQ_INIT(&rig->answers);
    begin_epoch(rig, false);
}

void rig_close(server_rig *rig)
{
    pskv_messages_clear(&rig->log);
    pskv_messages_clear(&rig->answers);
    pskv_server_free(rig->primary.core);
    pskv_server_free(rig->backup.core);
}

void rig_assign_backup(server_rig *rig)
{
    if (!rig->backup.core)
        rig->backup.core = pskv_server_new(&rig->config);
    begin_epoch(rig, true);
}

bool rig_is_whole(const server_rig *rig)
{
    for (uint32_t partition = 0; partition < rig->config.num_partitions; partition++)
        if (rig->backing[partition] != PSKV_BACKING_WHOLE)
            return false;
    return true;
}

void rig_fail_over(server_rig *rig)
{
    pskv_messages_clear(&rig->log);
    pskv_server_free(rig->primary.core);
    rig->primary = rig->backup;
    rig->backup = (rig_server){0};
    begin_epoch(rig, false);
}

void rig_roster(server_rig *rig, pskv_roster roster, const pskv_standing *standings)
{
    pskv_slice bytes =
        pskv_slice_of(pskv_buffer_copy(standings, rig->config.num_workers * sizeof *standings));
    pskv_control control = {PSKV_ROSTER, .roster = roster, .payload = bytes};
    pskv_server_obey(rig->primary.core, &control);
    if (rig->backup.core)
        pskv_server_obey(rig->backup.core, &control);
    pskv_slice_drop(&bytes);
    rig_to_primary(rig, NULL);
}

pskv_key_spec rig_key(uint32_t id, uint64_t count, bool is_table)
{
    pskv_key_spec spec = {.name = "key",
                          .dtype = PSKV_FLOAT32,
                          .ndim = 1,
                          .shape = {count},
                          .mode = PSKV_MODE_SYNC,
                          .table = is_table,
                          .id = id,
                          .spread = 1,
                          .chunk_elements = is_table ? 1 << 16 : (uint32_t)count,
                          .num_chunks = 1};
    pskv_optimizer_import(NULL, &spec.optimizer, NULL);
    return spec;
}

pskv_message *rig_request(const server_rig *rig, uint32_t rank, const pskv_key_spec *spec,
                          pskv_piece piece, const void *bytes, const pskv_optimizer *optimizer)
{
    pskv_messages outbox = STAILQ_HEAD_INITIALIZER(outbox);
    pskv_message_builder builder = {PSKV_REQUESTS, {RIG_JOB_ID, rank, 1}, .outbox = &outbox};
    pskv_request_extras extras = {pskv_key_partition(spec, piece.chunk, rig->config.num_partitions),
                                  optimizer, .spec = piece.flags & PSKV_PIECE_INIT ? spec : NULL};
    pskv_buffer *copy = pskv_buffer_copy(bytes, piece.bytes);
    copy->reply = copy->data;
    bool is_query = piece.flags == PSKV_PIECE_PULL && spec->table;
    extras.query = is_query ? pskv_slice_of(copy) : (pskv_slice){0};
    pskv_builder_add_request(&builder, piece, is_query ? (pskv_slice){0} : pskv_slice_of(copy),
                             &extras);
    pskv_builder_flush(&builder);
    pskv_builder_clear(&builder);
    pskv_buffer_unref(copy);
    return pskv_messages_pop(&outbox);
}

bool rig_next_answers(server_rig *rig, pskv_data *data)
{
    pskv_message *sent = pskv_messages_pop(&rig->answers);
    if (!sent)
        return false;
    pskv_message *joined = pskv_message_joined(sent);
    PSKV_ASSERT(pskv_data_decode(joined, data));
    pskv_message_free(joined);
    pskv_message_free(sent);
    return true;
}
