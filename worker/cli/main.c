/* pskv-worker: chooses a command and reports how it ended. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/message.h"
#include "common/base/text.h"
#include "worker/cli/commands.h"
#include "worker/cli/train/stop.h"

static const struct {
    const char *name;
    pskv_status (*run)(pskv_arguments *arguments, pskv_error *error);
    const char *summary;
} commands[] = {
    {"train", pskv_command_train, "train a built-in model, as one worker of a job"},
    {"bench", pskv_command_bench, "time pushes and pulls, as one worker of a job"},
    {"shard", pskv_command_shard, "write one shard of a dataset to standard output"},
    {"checkpoint", pskv_command_checkpoint, "inspect, verify or export a checkpoint"},
    {"serve", pskv_command_serve, "load checkpoints, as the one worker of a serving job"},
};

static void print_usage(FILE *to)
{
    fputs("usage: pskv-worker COMMAND [FLAG...]\n\nCommands:\n", to);
    for (size_t i = 0; i < PSKV_COUNT(commands); i++)
        fprintf(to, "  %-10s  %s\n", commands[i].name, commands[i].summary);
    fputs("\n`pskv-worker COMMAND --help` lists a command's flags; --version prints the version.\n",
          to);
}

static pskv_status run(const char *name, pskv_arguments *arguments, pskv_error *error)
{
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0) {
        print_usage(stdout);
        return PSKV_OK;
    }
    if (strcmp(name, "--version") == 0) {
        printf("pskv-worker %s (protocol %d)\n", PSKV_VERSION, PSKV_PROTOCOL);
        return PSKV_OK;
    }
    pskv_suggestion suggestion = {.word = name};
    for (size_t i = 0; i < PSKV_COUNT(commands); i++) {
        if (strcmp(name, commands[i].name) == 0)
            return commands[i].run(arguments, error);
        pskv_suggestion_offer(&suggestion, commands[i].name);
    }
    if (suggestion.best)
        return pskv_fail(error, PSKV_ERR_CONFIG, "unknown command %s (did you mean %s?)",
                         pskv_quote(name).text, suggestion.best);
    return pskv_fail(error, PSKV_ERR_CONFIG, "unknown command %s: --help lists them",
                     pskv_quote(name).text);
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        print_usage(stderr);
        return 2;
    }
    /* A write past `ulimit -f` should fail with a message, like any other. */
    signal(SIGXFSZ, SIG_IGN);
    pskv_arguments arguments = {.count = argc - 2, .words = argv + 2};
    pskv_error error = {0};
    pskv_status status = run(argv[1], &arguments, &error);
    if ((fflush(stdout) != 0 || ferror(stdout)) && status == PSKV_OK)
        status = pskv_fail(&error, PSKV_ERR_SYSTEM, "cannot write to standard output: %s",
                           strerror(errno));
    if (status == PSKV_OK)
        return 0;
    fprintf(stderr, "pskv-worker: %s\n", error.message);
    if (status == PSKV_ERR_INTERRUPTED)
        return 128 + pskv_stop_signal();
    return status == PSKV_ERR_CONFIG ? 2 : 1;
}
