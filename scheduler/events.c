#include "scheduler/events.h"

#include <jansson.h>

#include "common/text.h"

/* Takes over `event`. */
static void print(json_t *event)
{
    json_dumpf(event, stdout, JSON_COMPACT);
    fputc('\n', stdout);
    fflush(stdout);
    json_decref(event);
}

/* JSON must be UTF-8, which a host's name or an abort's reason need not be. */
static json_t *text(const char *given)
{
    json_t *string = json_string(given);
    return string ? string : json_string(pskv_quote(given).text);
}

void pskv_events_listening(uint16_t port)
{
    print(json_pack("{s:s, s:i}", "event", "listening", "port", (int)port));
}

void pskv_events_notice(void *context, const pskv_notice *notice)
{
    static const char *const names[] = {"joined", "started", "closed", "failed", "finished"};
    (void)context;
    json_t *event = json_pack("{s:s}", "event", names[notice->type]);
    if (notice->type == PSKV_NOTICE_FAILED)
        json_object_set_new(event, "message", text(notice->message));
    if (notice->rank != PSKV_NO_RANK) {
        json_object_set_new(event, "role", json_string(pskv_role_name(notice->role)));
        json_object_set_new(event, "rank", json_integer(notice->rank));
        json_object_set_new(event, "host", text(notice->host));
    } else if (notice->type == PSKV_NOTICE_FAILED) {
        json_object_set_new(event, "role", json_null());
        json_object_set_new(event, "rank", json_null());
    }
    print(event);
}
