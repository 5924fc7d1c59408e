#include "tests/unit/support/replica_rig.h"

#include "common/base/clock.h"

#define TO_BACKUP 1
#define ACCEPTED_PEER ((UINT64_C(1) << 32) + 1)

/* Takes over `message`, which may be NULL. */
static void work(replica_rig *rig, pskv_server *server, pskv_message *message, pskv_messages *sent)
{
    rig->now_us += PSKV_MS;
    if (message && !pskv_server_failure(server))
        pskv_server_receive(server, ACCEPTED_PEER, message, rig->now_us);
    pskv_message_free(message);
    if (pskv_server_failure(server))
        return;
    do {
        for (pskv_task *task; (task = pskv_server_next_task(server));) {
            pskv_task_run(task);
            pskv_server_finish(server, task, rig->now_us);
        }
    } while (pskv_server_tick(server, rig->now_us));
    pskv_server_flush(server, sent);
}

void rig_to_primary(replica_rig *rig, pskv_message *message)
{
    pskv_messages sent = STAILQ_HEAD_INITIALIZER(sent);
    work(rig, rig->primary, message, &sent);
    for (pskv_message *each; (each = pskv_messages_pop(&sent));) {
        pskv_messages *queue = each->peer == TO_BACKUP ? &rig->log : &rig->answers;
        STAILQ_INSERT_TAIL(queue, each, link);
    }
    for (pskv_serving news; pskv_server_next_report(rig->primary, &news);)
        rig->is_whole = news.backing == PSKV_BACKING_WHOLE;
}

void rig_to_backup(replica_rig *rig, pskv_message *message)
{
    pskv_messages sent = STAILQ_HEAD_INITIALIZER(sent);
    work(rig, rig->backup, message, &sent);
    for (pskv_message *each; (each = pskv_messages_pop(&sent));)
        rig_to_primary(rig, each);
}

static void make_primary(replica_rig *rig, uint32_t epoch, bool has_backup)
{
    pskv_control order = {PSKV_ASSIGN, .assignment = {0, epoch, .duty = PSKV_DUTY_PRIMARY}};
    order.assignment.backup.port = has_backup;
    pskv_server_obey(rig->primary, &order, rig->now_us);
    pskv_server_link(rig->primary, 0, true);
    rig_to_primary(rig, NULL);
}

void rig_open(replica_rig *rig, const pskv_partition_config *config)
{
    *rig = (replica_rig){.primary = pskv_server_new(config, 1000 * PSKV_SECOND),
                         .backup = pskv_server_new(config, 1000 * PSKV_SECOND)};
    STAILQ_INIT(&rig->log);
    STAILQ_INIT(&rig->answers);
    make_primary(rig, 1, false);
}

void rig_assign_backup(replica_rig *rig)
{
    make_primary(rig, 2, true);
}

void rig_fail_over(replica_rig *rig)
{
    pskv_messages_clear(&rig->log);
    pskv_server_free(rig->primary);
    rig->primary = rig->backup;
    rig->backup = NULL;
    rig->is_whole = false;
    make_primary(rig, 3, false);
}

void rig_close(replica_rig *rig)
{
    pskv_messages_clear(&rig->log);
    pskv_messages_clear(&rig->answers);
    pskv_server_free(rig->primary);
    pskv_server_free(rig->backup);
}
