#include "common/net/session/pipeline.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "common/net/session/record.h"

/* A smaller payload is sealed in less time than it takes to reach another thread and come back. */
#define MIN_POOLED_BYTES ((size_t)128 << 10)
/* Received bytes that may be queued, for each thread. Beyond them, ZeroMQ's queue fills. */
#define READ_AHEAD_BYTES ((size_t)2 << 20)
/* Counted for each received record besides its bytes, which bounds their number. */
#define RECORD_COST_BYTES ((size_t)8 << 10)

typedef struct pskv_queued_record {
    pskv_work work;
    STAILQ_ENTRY(pskv_queued_record) link;
    pskv_transport *transport;
    pskv_session *session; /* NULL once it is cancelled */
    bool pooled;           /* until it is collected, the fields below are another thread's */
    size_t received_bytes; /* counted in read_ahead_bytes; 0 if it is being sent */

    pskv_net_record record;
    pskv_seal seal;
    pskv_message *message; /* to send, until it is sealed */
    bool sealed;
    zmq_msg_t frames[2];
} queued;

static queued *enqueue(pskv_session *session, pskv_record_queue *queue,
                       const pskv_net_record *record)
{
    queued *new = pskv_memory_new(1, sizeof *new);
    *new = (queued){.transport = session->transport, .session = session, .record = *record};
    zmq_msg_init(&new->frames[0]);
    zmq_msg_init(&new->frames[1]);
    STAILQ_INSERT_TAIL(queue, new, link);
    return new;
}

/* The first record, unless there is none or a thread has it. */
static queued *dequeue(pskv_record_queue *queue)
{
    queued *first = STAILQ_FIRST(queue);
    if (!first || first->pooled)
        return NULL;
    STAILQ_REMOVE_HEAD(queue, link);
    return first;
}

static void free_queued(queued *gone)
{
    gone->transport->read_ahead_bytes -= gone->received_bytes;
    pskv_buffer_unref(gone->record.copy);
    pskv_seal_clear(&gone->seal);
    zmq_msg_close(&gone->frames[0]);
    zmq_msg_close(&gone->frames[1]);
    free(gone);
}

static void cancel(pskv_record_queue *queue)
{
    for (queued *each = STAILQ_FIRST(queue), *next; each; each = next) {
        next = STAILQ_NEXT(each, link);
        each->session = NULL;
        if (!each->pooled)
            free_queued(each);
    }
    STAILQ_INIT(queue);
}

void pskv_pipeline_cancel(pskv_session *session)
{
    cancel(&session->outgoing);
    cancel(&session->incoming);
}

static void wake(void *poller)
{
    pskv_poller_wake(poller);
}

/* Starts the threads for the first such record. If they cannot start, none is used. */
static bool is_for_pool(pskv_transport *transport, const pskv_net_record *record)
{
    int *threads = &transport->config.io_threads;
    if (*threads <= 1 || !record->seals_payload || record->payload_bytes < MIN_POOLED_BYTES)
        return false;
    if (!transport->pool &&
        pskv_thread_pool_create("pskv-seal", (size_t)*threads, wake, &transport->poller,
                                &transport->pool, NULL) != PSKV_OK)
        *threads = 1;
    return transport->pool != NULL;
}

/* False if the record must stay on this thread after all. */
static bool submit(queued *each, pskv_seal *seal, void (*run)(pskv_work *work))
{
    const pskv_net_record *record = &each->record;
    if (!pskv_seal_split(seal, (size_t)record->header_bytes + record->payload_bytes, record->renews,
                         &each->seal))
        return false;
    each->work.run = run;
    each->pooled = true;
    pskv_thread_pool_submit(each->transport->pool, each->transport->num_submitted++, &each->work);
    return true;
}

/* Frees the message at once: its sender may be waiting for its memory, outside the net.
 */
static void seal_with(queued *each, pskv_seal *seal)
{
    each->sealed =
        pskv_record_seal(&each->record, each->transport, seal, each->message, each->frames);
    pskv_message_free(each->message);
}

static void run_seal(pskv_work *work)
{
    queued *each = (queued *)work;
    seal_with(each, &each->seal);
}

/* Severing the connection ends the session in the usual way, after what has already arrived. */
static void stop_sending(pskv_session *session)
{
    session->writable = false;
    cancel(&session->outgoing);
    pskv_descriptor_sever(&session->connection);
}

static void write_ready(pskv_session *session)
{
    for (queued *each; (each = dequeue(&session->outgoing)); free_queued(each))
        if (!each->sealed || !pskv_record_write(&each->record, session, each->frames))
            stop_sending(session);
}

void pskv_pipeline_send(pskv_session *session, pskv_frame_type type, pskv_message *message)
{
    pskv_net_record record = pskv_record_plan(session, type, message);
    bool for_pool = is_for_pool(session->transport, &record);
    if (!for_pool && STAILQ_EMPTY(&session->outgoing)) {
        if (!pskv_record_send(&record, session, message))
            stop_sending(session);
        pskv_message_free(message);
        return;
    }
    queued *each = enqueue(session, &session->outgoing, &record);
    each->message = message;
    if (!for_pool || !submit(each, &session->sending, run_seal))
        seal_with(each, &session->sending);
    write_ready(session);
}

static pskv_status report(pskv_session *session, pskv_net_record *record, zmq_msg_t *frames,
                          pskv_error *error)
{
    pskv_message *message = NULL;
    pskv_status status = pskv_record_finish(record, session, frames, &message, error);
    if (status != PSKV_OK || record->type == PSKV_FRAME_PADDING) {
        pskv_message_free(message);
        return status;
    }
    session->transport->counters.received_bytes += message->header.size + message->payload_bytes;
    pskv_transport_notify(session->transport, PSKV_NET_MESSAGE, session->peer, message);
    return PSKV_OK;
}

static pskv_status report_ready(pskv_session *session, pskv_error *error)
{
    pskv_status status = PSKV_OK;
    for (queued *each; status == PSKV_OK && (each = dequeue(&session->incoming)); free_queued(each))
        status = report(session, &each->record, each->frames, error);
    return status;
}

static void run_unseal(pskv_work *work)
{
    queued *each = (queued *)work;
    pskv_record_unseal(&each->record, &each->seal, each->frames);
}

pskv_status pskv_pipeline_receive(pskv_session *session, zmq_msg_t *frames, size_t count,
                                  pskv_error *error)
{
    pskv_net_record record;
    pskv_status status = pskv_record_parse(session, frames, count, &record, error);
    if (status != PSKV_OK)
        return status;
    bool for_pool = is_for_pool(session->transport, &record);
    if (!for_pool && STAILQ_EMPTY(&session->incoming)) {
        pskv_record_unseal(&record, &session->receiving, frames);
        return report(session, &record, frames, error);
    }
    queued *each = enqueue(session, &session->incoming, &record);
    each->received_bytes = RECORD_COST_BYTES + record.header_bytes + record.payload_bytes;
    session->transport->read_ahead_bytes += each->received_bytes;
    for (size_t i = 0; i < count; i++)
        zmq_msg_move(&each->frames[i], &frames[i]);
    if (!for_pool || !submit(each, &session->receiving, run_unseal))
        pskv_record_unseal(&each->record, &session->receiving, each->frames);
    return report_ready(session, error);
}

pskv_session *pskv_pipeline_collect(pskv_transport *transport, pskv_error *error)
{
    for (pskv_work *work; transport->pool && (work = pskv_thread_pool_collect(transport->pool));) {
        queued *each = (queued *)work;
        pskv_session *session = each->session;
        transport->num_collected++;
        each->pooled = false;
        if (!session) {
            free_queued(each);
        } else if (each->received_bytes == 0) {
            write_ready(session);
        } else {
            /* Its owner may be waiting for the last record, to end the session. */
            pskv_polled_insist(session->polled);
            if (report_ready(session, error) != PSKV_OK)
                return session;
        }
    }
    return NULL;
}

bool pskv_pipeline_wait_if_full(pskv_transport *transport)
{
    bool full = transport->pool && transport->read_ahead_bytes >=
                                       (size_t)transport->config.io_threads * READ_AHEAD_BYTES;
    if (full)
        pskv_thread_pool_wait(transport->pool);
    return full;
}

void pskv_pipeline_stop(pskv_transport *transport)
{
    while (transport->num_collected < transport->num_submitted) {
        pskv_thread_pool_wait(transport->pool);
        pskv_pipeline_collect(transport, NULL);
    }
    pskv_thread_pool_destroy(transport->pool);
}
