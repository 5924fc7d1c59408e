/* What the API tells and asks the core about served checkpoints. */
#include "worker/lib/core/modules.h"

uint32_t pskv_client_hold_checkpoint(pskv_client *client)
{
    return pskv_checkpoints_read_hold(&client->context.served, 0);
}

void pskv_client_let_go_checkpoint(pskv_client *client, uint32_t number)
{
    pskv_checkpoints_read_let_go(&client->context.served, &client->context.member.channel, number);
}

uint32_t pskv_client_generation(const pskv_client *client)
{
    return client->context.generation;
}

void pskv_client_publish(pskv_client *client, const pskv_served *served)
{
    pskv_context_send(&client->context, &(pskv_control){PSKV_SERVED, .served = *served});
}

pskv_still_read pskv_client_still_read(const pskv_client *client)
{
    return (pskv_still_read){client->still_read.first, pskv_slice_ref(client->still_read.older)};
}

void pskv_client_make_read_only(pskv_client *client)
{
    client->is_read_only = true;
}
