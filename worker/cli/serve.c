/* pskv-worker serve: the one worker of a serving job. */
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "common/base/error.h"
#include "worker/cli/commands.h"
#include "worker/cli/common/job.h"

#define LOOK_EVERY_US 20000

static const char usage[] = "usage: pskv-worker serve DIR\n\n"
                            "Keeps a serving job's servers loaded with the newest checkpoint in "
                            "DIR, until it gets SIGTERM\n"
                            "or SIGINT. `pskv-launch --serve DIR` starts it for you.\n";

static volatile sig_atomic_t must_stop;

static void note_signal(int number)
{
    must_stop = number;
}

static pskv_status serve(pskv_store *store, void *directory, pskv_error *error)
{
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = note_signal}, NULL);
    sigaction(SIGINT, &(struct sigaction){.sa_handler = note_signal}, NULL);
    pskv_status status = PSKV_OK;
    while (!must_stop && (status = pskv_serve(store, directory, error)) == PSKV_OK)
        usleep(LOOK_EVERY_US);
    return status;
}

pskv_status pskv_command_serve(pskv_arguments *arguments, pskv_error *error)
{
    pskv_status status = pskv_options_parse(&(pskv_option){0}, 0, arguments, NULL, error);
    if (status != PSKV_OK)
        return status;
    if (arguments->help) {
        fputs(usage, stdout);
        return PSKV_OK;
    }
    if (arguments->count != 1)
        return pskv_fail(error, PSKV_ERR_CONFIG, "expected: serve DIR");
    return pskv_job_run(&PSKV_OPTIONS_INIT, serve, arguments->words[0], error);
}
