/* A worker's core, when a server or the scheduler does not answer. */
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "tests/unit/support/unit.h"
#include "worker/lib/core/client.h"

#define SILENCE_US (30 * PSKV_SECOND)

static pskv_client *client;
static uint64_t num_heard;

static void hear(pskv_control control, uint64_t now_us)
{
    control.number = ++num_heard;
    pskv_message *message = pskv_control_encode(&control, 0);
    pskv_client_control(client, message, now_us);
    pskv_message_free(message);
}

static void hear_route(uint32_t server, uint64_t now_us)
{
    pskv_slice list = pskv_slice_of(pskv_buffer_copy(&server, sizeof server));
    hear((pskv_control){PSKV_ROUTE, .route = {server, "h", "192.0.2.1", 1}, .payload = list},
         now_us);
    pskv_slice_drop(&list);
}

static bool has_given_up(uint64_t now_us)
{
    pskv_client_data_tick(client, now_us);
    return pskv_client_check(client, NULL) != PSKV_OK;
}

static void join(void)
{
    static const char *const given[] = {"PSKV_HOST_NAME=h", "DMLC_PS_ROOT_URI=h", NULL};
    pskv_settings settings;
    CU_ASSERT_FATAL(pskv_settings_load(given, &settings, NULL) == PSKV_OK &&
                    pskv_settings_finish(&settings, PSKV_WORKER, NULL) == PSKV_OK);
    settings.patience.silence_us = SILENCE_US;
    client =
        pskv_client_new(&settings, &(pskv_client_config){.mode = PSKV_MODE_SYNC, .nonce = 1}, 0);
    pskv_member_up(pskv_client_member(client), 0);
    num_heard = 0;
    hear((pskv_control){PSKV_WELCOME, .welcome = {.job_id = 1,
                                                  .incarnation = 1,
                                                  .num_workers = 1,
                                                  .num_servers = 2,
                                                  .num_partitions = 2,
                                                  .replicas = 1,
                                                  .beat_us = PSKV_SECOND}},
         0);
}

static void the_time_of_every_link_starts_with_the_last_route(void)
{
    join();
    hear_route(0, 0);
    hear_route(1, SILENCE_US - 1);
    CU_ASSERT_FALSE(has_given_up(2 * SILENCE_US - 2));
    CU_ASSERT(has_given_up(2 * SILENCE_US));
    pskv_client_free(client);
}

static void statistics_do_not_pile_up_for_a_scheduler_that_is_away(void)
{
    join();
    const pskv_channel *channel = &pskv_client_member(client)->channel;
    for (uint64_t beat = 0; beat < 100; beat++)
        pskv_client_beat(client, false, beat);
    uint64_t sent = channel->sent;
    CU_ASSERT(sent > 0 && sent < 20);
    hear((pskv_control){PSKV_START, .acknowledged = sent}, 100);
    pskv_client_beat(client, false, 100);
    CU_ASSERT(channel->sent == sent + 1);
    pskv_client_free(client);
}

UNIT_CASES(UNIT_CASE(the_time_of_every_link_starts_with_the_last_route),
           UNIT_CASE(statistics_do_not_pile_up_for_a_scheduler_that_is_away))
