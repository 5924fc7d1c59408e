#include "common/wire/control.h"

#include <string.h>

#include "common/wire/codec.h"

#define TEXT(codec, array) pskv_codec_text(codec, array, sizeof(array))

const char *pskv_collective_name(pskv_collective collective)
{
    static const char *const names[] = {"barrier", "allgather",         "save",
                                        "restore", "restore (reading)", "close"};
    return names[collective];
}

void pskv_codec_join(pskv_codec *codec, pskv_join *join)
{
    pskv_codec_enum(codec, &join->role, PSKV_OBSERVER);
    codec->failed |= join->role == PSKV_SCHEDULER;
    pskv_codec_u32(codec, &join->rank);
    pskv_codec_u64(codec, &join->nonce);
    pskv_codec_u64(codec, &join->job_id);
    pskv_codec_u64(codec, &join->settled);
    pskv_codec_u32(codec, &join->num_workers);
    pskv_codec_u32(codec, &join->num_servers);
    TEXT(codec, join->job);
    TEXT(codec, join->host);
    pskv_codec_u64(codec, &join->beat_us);
    pskv_codec_bool(codec, &join->only_asks);
    TEXT(codec, join->address);
    pskv_codec_u16(codec, &join->port);
    pskv_codec_bool(codec, &join->beside_scheduler);
    pskv_codec_u64(codec, &join->memory_bytes);
    pskv_codec_enum(codec, &join->pools.count, PSKV_MAX_POOLS);
    for (uint32_t i = 0; i < join->pools.count && !codec->failed; i++) {
        pskv_codec_u64(codec, &join->pools.each[i].id);
        pskv_codec_u64(codec, &join->pools.each[i].bytes);
    }
}

static void code_welcome(pskv_codec *codec, pskv_welcome *welcome)
{
    pskv_codec_u64(codec, &welcome->job_id);
    pskv_codec_u32(codec, &welcome->rank);
    pskv_codec_u32(codec, &welcome->incarnation);
    pskv_codec_enum(codec, &welcome->num_workers, PSKV_MAX_WORKERS);
    pskv_codec_enum(codec, &welcome->num_servers, PSKV_MAX_SERVERS);
    pskv_codec_enum(codec, &welcome->num_partitions, PSKV_MAX_PARTITIONS);
    pskv_codec_u32(codec, &welcome->replicas);
    pskv_codec_bool(codec, &welcome->recovers);
    pskv_codec_bool(codec, &welcome->outlives);
    pskv_codec_bool(codec, &welcome->serves);
    pskv_codec_u64(codec, &welcome->beat_us);
    TEXT(codec, welcome->host);
    pskv_codec_u16(codec, &welcome->master_port);
}

static void code_route(pskv_codec *codec, pskv_route *route)
{
    pskv_codec_u32(codec, &route->server);
    TEXT(codec, route->host);
    TEXT(codec, route->address);
    pskv_codec_u16(codec, &route->port);
}

static void code_report(pskv_codec *codec, pskv_pulse *report)
{
    pskv_codec_bool(codec, &report->blocked);
    pskv_codec_u64(codec, &report->progress);
    pskv_codec_enum(codec, &report->waits_for, PSKV_WAIT_COLLECTIVE);
    pskv_codec_enum(codec, &report->collective, PSKV_CLOSE);
    TEXT(codec, report->key);
    pskv_codec_u64(codec, &report->waited_us);
}

void pskv_codec_outcome(pskv_codec *codec, pskv_error *outcome)
{
    pskv_codec_enum(codec, &outcome->status, PSKV_ERR_SKIPPED);
    TEXT(codec, outcome->message);
}

/* In 32 bits, so that one payload holds the needs of all the keys that a job may have. */
void pskv_codec_state_need(pskv_codec *codec, pskv_state_need *need)
{
    uint32_t both = need->key << 8 | need->bytes;
    pskv_codec_u32(codec, &both);
    *need = (pskv_state_need){both >> 8, both & UINT8_MAX};
}

static void code_control(pskv_codec *codec, pskv_control *control)
{
    pskv_codec_enum(codec, &control->type, PSKV_END);
    pskv_codec_u64(codec, &control->number);
    pskv_codec_u64(codec, &control->acknowledged);
    switch (control->type) {
    case PSKV_JOIN:
        pskv_codec_join(codec, &control->join);
        break;
    case PSKV_WELCOME:
        code_welcome(codec, &control->welcome);
        break;
    case PSKV_ROUTE:
        code_route(codec, &control->route);
        break;
    case PSKV_ASSIGN:
        pskv_codec_u32(codec, &control->assignment.partition);
        pskv_codec_u32(codec, &control->assignment.epoch);
        pskv_codec_enum(codec, &control->assignment.duty, PSKV_DUTY_PRIMARY);
        code_route(codec, &control->assignment.backup);
        break;
    case PSKV_ALLOT:
        pskv_codec_u64(codec, &control->allotment.bytes);
        pskv_codec_u64(codec, &control->allotment.primary_bytes);
        pskv_codec_u64(codec, &control->allotment.dense_bytes);
        pskv_codec_u64(codec, &control->allotment.spare_bytes);
        break;
    case PSKV_ALLOTTED:
        pskv_codec_u64(codec, &control->allotted.number);
        pskv_codec_u64(codec, &control->allotted.table_bytes);
        break;
    case PSKV_ROSTER:
        pskv_codec_u64(codec, &control->roster.number);
        pskv_codec_u32(codec, &control->roster.first_generation);
        break;
    case PSKV_SERVING:
        pskv_codec_u32(codec, &control->serving.partition);
        pskv_codec_u32(codec, &control->serving.epoch);
        pskv_codec_enum(codec, &control->serving.backing, PSKV_BACKING_NO_ROOM);
        pskv_codec_u64(codec, &control->serving.roster);
        break;
    case PSKV_READY:
        pskv_codec_u64(codec, &control->slow_rate);
        break;
    case PSKV_START:
        pskv_codec_u32(codec, &control->generation);
        pskv_codec_u64(codec, &control->slow_rate);
        pskv_codec_bool(codec, &control->has_unequal_shares);
        break;
    case PSKV_RELEASE:
    case PSKV_REENTER:
        pskv_codec_u32(codec, &control->generation);
        pskv_codec_outcome(codec, &control->outcome);
        pskv_codec_bool(codec, &control->was_alone);
        pskv_codec_bool(codec, &control->is_saving);
        break;
    case PSKV_PERFORMED:
        pskv_codec_outcome(codec, &control->outcome);
        pskv_codec_bool(codec, &control->is_saving);
        break;
    case PSKV_KEY_INIT:
    case PSKV_KEY_UPLOAD:
        pskv_codec_u64(codec, &control->query);
        pskv_codec_key(codec, &control->spec);
        break;
    case PSKV_KEY_RESTORE:
    case PSKV_KEY_RULE:
    case PSKV_KEY_FOUND:
        pskv_codec_u64(codec, &control->query);
        pskv_codec_key(codec, &control->spec);
        pskv_codec_optimizer(codec, &control->optimizer);
        break;
    case PSKV_KEY_FIND:
    case PSKV_KEY_STORED:
        pskv_codec_u64(codec, &control->query);
        pskv_codec_u64(codec, &control->first_query);
        pskv_codec_name(codec, &control->spec.name);
        if (!codec->failed && !*control->spec.name)
            pskv_codec_u32(codec, &control->spec.id);
        break;
    case PSKV_KEY_DENIED:
    case PSKV_KEY_RESERVED:
        pskv_codec_u64(codec, &control->query);
        pskv_codec_outcome(codec, &control->outcome);
        break;
    case PSKV_ENTER:
        pskv_codec_enum(codec, &control->collective, PSKV_CLOSE);
        pskv_codec_u64(codec, &control->rounds);
        break;
    case PSKV_GATHER:
        pskv_codec_u64(codec, &control->gather.offset);
        pskv_codec_u64(codec, &control->gather.total);
        break;
    case PSKV_RESIDUAL_READ:
    case PSKV_RESIDUAL_ADD:
        pskv_codec_key(codec, &control->spec);
        pskv_codec_u32(codec, &control->block.rank);
        pskv_codec_u64(codec, &control->block.first);
        pskv_codec_u64(codec, &control->block.count);
        pskv_codec_u64(codec, &control->query);
        break;
    case PSKV_KEY_RESERVE:
    case PSKV_RESIDUAL_DONE:
        pskv_codec_u64(codec, &control->query);
        break;
    case PSKV_SERVED:
        pskv_codec_u32(codec, &control->served.number);
        TEXT(codec, control->served.path);
        pskv_codec_u64(codec, &control->served.age_us);
        pskv_codec_outcome(codec, &control->served.trouble);
        break;
    case PSKV_READING:
        pskv_codec_u32(codec, &control->served.number);
        break;
    case PSKV_STATS:
        pskv_codec_stats(codec, &control->stats);
        break;
    case PSKV_PROBE:
        pskv_codec_u64(codec, &control->probe);
        break;
    case PSKV_BEAT:
    case PSKV_PROBED:
        pskv_codec_u64(codec, &control->probe);
        pskv_codec_u32(codec, &control->deaths);
        code_report(codec, &control->report);
        break;
    case PSKV_REFUSE:
    case PSKV_SAVED:
    case PSKV_FAIL:
    case PSKV_END:
        pskv_codec_outcome(codec, &control->outcome);
        break;
    case PSKV_GOODBYE:
    case PSKV_ARRIVE:
    case PSKV_PERFORM:
    case PSKV_SKIP:
        break;
    }
}

pskv_message *pskv_control_encode(pskv_control *control, uint64_t peer)
{
    pskv_codec codec;
    pskv_codec_write(&codec, 128);
    code_control(&codec, control);
    pskv_message *message = pskv_message_new(peer, pskv_codec_output(&codec), 1);
    pskv_message_add(message, pskv_slice_ref(control->payload));
    return message;
}

bool pskv_control_decode(const pskv_message *message, pskv_control *control)
{
    memset(control, 0, sizeof *control);
    pskv_codec codec;
    pskv_codec_read(&codec, message->header);
    code_control(&codec, control);
    control->payload = pskv_message_payload(message);
    if (pskv_codec_done(&codec) && pskv_control_is_numbered(control->type) == (control->number > 0))
        return true;
    pskv_control_clear(control);
    return false;
}

void pskv_control_clear(pskv_control *control)
{
    if ((control->type >= PSKV_KEY_INIT && control->type <= PSKV_KEY_STORED) ||
        control->type == PSKV_RESIDUAL_READ || control->type == PSKV_RESIDUAL_ADD)
        pskv_key_clear(&control->spec);
    else if (control->type == PSKV_STATS)
        pskv_stats_clear(&control->stats);
}
