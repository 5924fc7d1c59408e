#include "worker/cli/train/stop.h"

#include <signal.h>
#include <stdatomic.h>

#include "common/base/memory.h"
#include "worker/cli/common/job.h"

#define KEY "stop"

static const int signals[] = {SIGTERM, SIGINT};
static atomic_int caught;

static void note_signal(int number)
{
    caught = number;
}

/* A second Ctrl-C ends the process. SIGTERM may well come twice: from Slurm and the launcher. */
static void handle_signals(void (*handler)(int))
{
    for (size_t i = 0; i < PSKV_COUNT(signals); i++) {
        struct sigaction before, action = {.sa_handler = handler, .sa_flags = SA_RESTART};
        if (signals[i] == SIGINT)
            action.sa_flags |= (int)SA_RESETHAND;
        if (sigaction(signals[i], NULL, &before) == 0 && before.sa_handler != SIG_IGN)
            sigaction(signals[i], &action, NULL);
    }
}

int pskv_stop_signal(void)
{
    return caught;
}

void pskv_stop_adopt(int number)
{
    caught = number;
}

void pskv_stop_release(void)
{
    handle_signals(SIG_DFL);
    if (caught)
        raise(caught);
}

pskv_status pskv_ballot_open(pskv_store *store, bool in_rounds, pskv_ballot *ballot,
                             pskv_error *error)
{
    *ballot = (pskv_ballot){.store = store};
    handle_signals(note_signal);
    return pskv_job_init_counter(store, KEY, in_rounds ? PSKV_MODE_SYNC : PSKV_MODE_ASYNC, error);
}

pskv_status pskv_ballot_cast(pskv_ballot *ballot, pskv_error *error)
{
    ballot->vote = caught != 0;
    pskv_item item = {KEY, PSKV_INT32, 1, &ballot->vote, &ballot->total};
    pskv_status status = pskv_pushpull_async(ballot->store, &item, 1, NULL, &ballot->ticket, error);
    ballot->is_out = status == PSKV_OK;
    return status;
}

pskv_status pskv_ballot_count(pskv_ballot *ballot, pskv_error *error)
{
    if (!ballot->is_out)
        return PSKV_OK;
    ballot->is_out = false;
    return pskv_wait(ballot->store, ballot->ticket, -1, error);
}
