#include "scheduler/events.h"

#include "scheduler/http/json.h"

/* Takes over `event`. */
static void print(json_t *event)
{
    json_dumpf(event, stdout, JSON_COMPACT);
    fputc('\n', stdout);
    fflush(stdout);
    json_decref(event);
}

void pskv_events_listening(uint16_t port, const char *url)
{
    print(json_pack("{s:s, s:i, s:o}", "event", "listening", "port", (int)port, "http",
                    pskv_json_text(url)));
}

void pskv_events_master_port(uint16_t port)
{
    print(json_pack("{s:s, s:i}", "event", "master_port", "port", (int)port));
}

void pskv_events_notice(void *context, const pskv_notice *notice)
{
    static const char *const names[] = {"joined", "started",    "closed", "failed",    "finished",
                                        "died",   "replicated", "served", "not_served"};
    (void)context;
    json_t *event = json_pack("{s:s}", "event", names[notice->type]);
    if (notice->message[0])
        json_object_set_new(event, "message", pskv_json_text(notice->message));
    if (notice->rank != PSKV_NO_RANK) {
        json_object_set_new(event, "role", json_string(pskv_role_name(notice->role)));
        json_object_set_new(event, "rank", json_integer(notice->rank));
        json_object_set_new(event, "host", pskv_json_text(notice->host));
    } else if (notice->type == PSKV_NOTICE_FAILED) {
        json_object_set_new(event, "role", json_null());
        json_object_set_new(event, "rank", json_null());
    }
    print(event);
}

void pskv_events_summary(const char *text)
{
    print(json_pack("{s:s, s:o}", "event", "summary", "text", pskv_json_text(text)));
}
