#include "common/node/program.h"

#include <inttypes.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/text.h"

static atomic_int stop_signal;

static void note_signal(int number)
{
    stop_signal = number;
}

static void prepare_process(void)
{
    static const int stops[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < sizeof stops / sizeof *stops; i++) {
        struct sigaction action;
        sigaction(stops[i], NULL, &action);
        if (action.sa_handler != SIG_IGN) /* nohup stays in force */
            sigaction(stops[i], &(struct sigaction){.sa_handler = note_signal}, NULL);
    }
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    /* Each worker takes a few descriptors. */
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}

static pskv_status read_settings(pskv_role role, pskv_arguments *arguments, pskv_settings *settings,
                                 pskv_error *error)
{
    if (pskv_settings_load(NULL, settings, error) != PSKV_OK ||
        pskv_options_parse(pskv_settings_table, 1u << role, arguments, settings, error) != PSKV_OK)
        return error->status;
    if (arguments->count > 0)
        return pskv_fail(error, PSKV_ERR_CONFIG, "unexpected argument %s: see --help",
                         pskv_quote(arguments->words[0]).text);
    if (pskv_settings_finish(settings, role, error) != PSKV_OK)
        return error->status;
    return pskv_settings_finish_job(settings, role, error);
}

void pskv_program_start(pskv_role role, const char *about, int argc, char **argv,
                        pskv_settings *settings)
{
    const char *name = pskv_role_name(role);
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--version") == 0) {
            printf("pskv-%s %s (protocol %d)\n", name, PSKV_VERSION, PSKV_PROTOCOL);
            exit(0);
        }
        if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0) {
            printf("usage: pskv-%s [FLAG...]\n\n%s\n\nFlags, and the variables that they "
                   "override:\n",
                   name, about);
            pskv_options_help(pskv_settings_table, 1u << role, stdout);
            exit(0);
        }
    }
    pskv_arguments arguments = {.count = argc - 1, .words = argv + 1};
    pskv_error error;
    if (read_settings(role, &arguments, settings, &error) != PSKV_OK) {
        fprintf(stderr, "pskv-%s: error: %s\n", name, error.message);
        exit(2);
    }
    prepare_process();
}

int pskv_program_stop_signal(void)
{
    return stop_signal;
}

bool pskv_program_must_stop(const pskv_settings *settings, bool running, uint64_t now_us,
                            pskv_error *cause)
{
    static uint64_t stop_us = PSKV_NEVER;
    int number = stop_signal;
    if (number == SIGTERM && running && stop_us == PSKV_NEVER) {
        stop_us = now_us + (uint64_t)(settings->stop_timeout_s * PSKV_SECOND);
        pskv_log_write(&settings->log, PSKV_LOG_WARNING,
                       "after SIGTERM, serving until the workers end, for at most %g s",
                       settings->stop_timeout_s);
    }
    if (!number || (number == SIGTERM && running && now_us < stop_us))
        return false;
    pskv_fail(cause, PSKV_ERR_JOB_FAILED, "was stopped by a signal (%s)", strsignal(number));
    return true;
}

void pskv_program_log_refusal(const pskv_log *log, const pskv_error *why, uint64_t count)
{
    if (count <= 16 || (count & (count - 1)) == 0)
        pskv_log_write(log, PSKV_LOG_WARNING, "%s", why->message);
}

int pskv_program_end(const pskv_log *log, uint64_t refused, const pskv_error *outcome)
{
    if (refused > 0)
        pskv_log_write(log, PSKV_LOG_WARNING, "refused %" PRIu64 " connections or frames", refused);
    if (outcome->status == PSKV_OK)
        return 0;
    pskv_log_write(log, PSKV_LOG_ERROR, "%s", outcome->message);
    return 1;
}
