/* The calls in which an observer waits: for a key's version, and for a key to be created. */
#include "worker/lib/core/modules.h"

pskv_call *pskv_client_watch(pskv_client *client, const char *name, uint64_t version,
                             uint32_t restore)
{
    pskv_call *call = pskv_call_new(&client->calls, 1);
    if (version > 0)
        call->aim = (pskv_aim){version, client->context.member.patience.silence_us, restore};
    call->ops[0].key = pskv_known_keys_usable(&client->keys, name);
    call->ops[0].out = &call->version;
    pskv_client_submit(client, call);
    return call;
}

uint64_t pskv_call_version(const pskv_call *call, uint32_t *restore)
{
    *restore = call->last_restore;
    return call->version;
}

pskv_call *pskv_client_watch_keys(pskv_client *client)
{
    pskv_call *call = pskv_call_new(&client->calls, 0);
    call->awaits_keys = true;
    pskv_call_start(&client->calls, call);
    return call;
}

void pskv_client_withdraw(pskv_client *client, pskv_call *call)
{
    if (call->awaits_keys && !call->finished)
        pskv_call_finish(&client->calls, call);
    call->released = true;
    if (call->finished)
        pskv_call_free(&client->calls, call);
}
