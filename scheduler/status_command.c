#include "scheduler/status_command.h"

#include <signal.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "scheduler/http/fetch.h"

#define USAGE                                                                                      \
    "usage: pskv-scheduler status [--json] URL\n\n"                                                \
    "Prints the state of the job whose scheduler serves URL: the diagnosis, who waits for whom,\n" \
    "and the nodes. It exits with 1 if the job has failed or cannot be reached.\n\n"               \
    "It sends PSKV_HTTP_TOKEN, or the token in PSKV_HTTP_TOKEN_FILE, and for https it trusts\n"    \
    "PSKV_HTTP_CERT beside the system's authorities.\n\n"

typedef struct flags {
    bool json;
} flags;

static const pskv_option flag_table[] = {
    {"json", NULL, PSKV_OPTION_SWITCH, offsetof(flags, json), .help = "Print /status as it is"},
    {0},
};

static const char *text_of(const json_t *object, const char *name)
{
    const char *text = json_string_value(json_object_get(object, name));
    return text ? text : "-";
}

static double number_of(const json_t *object, const char *name)
{
    return json_number_value(json_object_get(object, name));
}

static pskv_phrase bytes_of(const json_t *object, const char *name)
{
    double bytes = number_of(object, name);
    return pskv_phrase_bytes(bytes >= 0 && bytes < 0x1p63 ? (uint64_t)bytes : 0);
}

/* Names come from other programs, and must not steer the terminal. */
static void print_text(const char *text, int width)
{
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        bool c1 = at[0] == 0xC2 && at[1] >= 0x80 && at[1] < 0xA0;
        width -= (*at & 0xC0) != 0x80;
        putchar(c1 || *at < ' ' || *at == 0x7F ? '?' : *at);
        at += c1;
    }
    printf("%*s", PSKV_MAX(width, 0), "");
}

static void print_ranks(const json_t *wait, const char *name, const char *role, const char *before)
{
    const json_t *ranks = json_object_get(wait, name);
    char count_name[32];
    snprintf(count_name, sizeof count_name, "num_%s", name);
    double count = number_of(wait, count_name);
    if (count > 0)
        printf("%s%s%s", before, role, count > 1 ? "s" : "");
    for (size_t i = 0; i < json_array_size(ranks); i++)
        printf("%s %.0f", i ? "," : "", json_number_value(json_array_get(ranks, i)));
    if (count > (double)json_array_size(ranks))
        printf(" and %.0f more", count - (double)json_array_size(ranks));
}

static void print_waits(const json_t *waits)
{
    if (json_array_size(waits) > 0)
        printf("\nWAITING\n");
    for (size_t i = 0; i < json_array_size(waits); i++) {
        const json_t *wait = json_array_get(waits, i), *key = json_object_get(wait, "key");
        printf("%8.2f s  ", number_of(wait, "seconds"));
        print_text(text_of(wait, "kind"), 0);
        if (json_is_string(key)) {
            printf(" of key ");
            print_text(pskv_quote(json_string_value(key)).text, 0);
        }
        print_ranks(wait, "workers", "worker", ": ");
        print_ranks(wait, "missing", "worker", "; missing: ");
        print_ranks(wait, "missing_servers", "server", "; missing: ");
        putchar('\n');
    }
}

static void print_node(const json_t *node, int host_width)
{
    printf("%6.0f  ", number_of(node, "rank"));
    print_text(text_of(node, "host"), host_width + 2);
    print_text(text_of(node, "state"), 12);
    if (!json_is_number(json_object_get(node, "heartbeat_age_s"))) {
        putchar('\n');
        return;
    }
    printf(" %5.1f s %10s/s %10s/s %10s", number_of(node, "heartbeat_age_s"),
           bytes_of(node, "sent_bytes_per_s").text, bytes_of(node, "received_bytes_per_s").text,
           bytes_of(node, "memory_bytes").text);
    const json_t *split = json_object_get(node, "split");
    if (split)
        printf(" %8.0f%% %7.0f%% %8.0f%%\n", 100 * number_of(split, "computing"),
               100 * number_of(split, "waiting"), 100 * number_of(split, "transfer"));
    else
        printf(" %4.0f%% %10s %9.0f\n", 100 * number_of(node, "busy"),
               bytes_of(node, "stored_bytes").text, number_of(node, "updates"));
}

static void print_rest(const json_t *page, double total)
{
    if (total > (double)json_array_size(page))
        printf("        and %.0f more\n", total - (double)json_array_size(page));
}

static void print_nodes(const json_t *nodes, double total, const char *title, const char *columns)
{
    size_t host_width = strlen("HOST");
    for (size_t i = 0; i < json_array_size(nodes); i++)
        host_width = PSKV_MAX(host_width, strnlen(text_of(json_array_get(nodes, i), "host"), 40));
    printf("\n%s  %-*s  %-12s %7s %12s %12s %10s %s\n", title, (int)host_width, "HOST", "STATE",
           "HEARD", "SENDS", "RECEIVES", "MEMORY", columns);
    for (size_t i = 0; i < json_array_size(nodes); i++)
        print_node(json_array_get(nodes, i), (int)host_width);
    print_rest(nodes, total);
}

static const struct {
    const char *title, *name;
} row_counts[] = {
    {"ROWS", "rows"},         {"CANDIDATES", "candidates"}, {"EXPIRED", "expired"},
    {"EVICTED", "evictions"}, {"DELETED", "deleted"},
};

static bool has_row_counts(const json_t *object)
{
    for (size_t i = 0; i < PSKV_COUNT(row_counts); i++)
        if (number_of(object, row_counts[i].name) > 0)
            return true;
    return false;
}

static void print_row_counts(const json_t *object)
{
    for (size_t i = 0; i < PSKV_COUNT(row_counts); i++)
        printf(" %13.0f", number_of(object, row_counts[i].name));
    putchar('\n');
}

static void print_tables(const json_t *status)
{
    const json_t *servers = json_object_get(status, "servers");
    printf("\nSERVER");
    for (size_t i = 0; i < PSKV_COUNT(row_counts); i++)
        printf(" %13s", row_counts[i].title);
    putchar('\n');
    for (size_t i = 0; i < json_array_size(servers); i++) {
        printf("%6.0f", number_of(json_array_get(servers, i), "rank"));
        print_row_counts(json_array_get(servers, i));
    }
    print_rest(servers, number_of(status, "num_servers"));
    printf("%6s", "all");
    print_row_counts(json_object_get(status, "totals"));
}

static void print_partitions(const json_t *partitions, double total)
{
    printf("\nPARTITION  PRIMARY  BACKUP\n");
    for (size_t i = 0; i < json_array_size(partitions); i++) {
        const json_t *each = json_array_get(partitions, i);
        printf("%9.0f  %7.0f  ", number_of(each, "partition"), number_of(each, "primary"));
        if (json_is_number(json_object_get(each, "backup")))
            printf("%6.0f  %s\n", number_of(each, "backup"),
                   json_is_true(json_object_get(each, "whole")) ? "whole" : "being filled");
        else
            printf("%6s\n", "none");
    }
    print_rest(partitions, total);
}

static void print_observers(const json_t *observers, double total)
{
    printf("\nOBSERVER    HEARD  HOST\n");
    for (size_t i = 0; i < json_array_size(observers); i++) {
        const json_t *each = json_array_get(observers, i);
        printf("%8.0f  %5.1f s  ", number_of(each, "rank"), number_of(each, "heartbeat_age_s"));
        print_text(text_of(each, "host"), 0);
        putchar('\n');
    }
    print_rest(observers, total);
}

static void print_numbers(json_t *reported)
{
    if (json_object_size(reported) > 0)
        printf("\nREPORTED\n");
    const char *name;
    const json_t *number;
    json_object_foreach(reported, name, number)
    {
        printf("  ");
        print_text(name, 16);
        if (json_is_number(json_object_get(number, "mean")))
            printf(" %g (from %g to %g)", number_of(number, "mean"), number_of(number, "min"),
                   number_of(number, "max"));
        else
            print_text(" not finite", 0);
        putchar('\n');
    }
}

static void print_status(json_t *status)
{
    print_text(text_of(status, "state"), 0);
    printf(", up %.0f s; workers: %.0f, servers: %.0f, keys: %.0f\n", number_of(status, "uptime_s"),
           number_of(status, "num_workers"), number_of(status, "num_servers"),
           number_of(status, "num_keys"));
    print_text(text_of(status, "diagnosis"), 0);
    putchar('\n');
    print_waits(json_object_get(status, "waiting"));
    print_nodes(json_object_get(status, "workers"), number_of(status, "num_workers"), "WORKER",
                "COMPUTING  WAITING  TRANSFER");
    print_nodes(json_object_get(status, "servers"), number_of(status, "num_servers"), "SERVER",
                " BUSY     STORED   UPDATES");
    if (has_row_counts(json_object_get(status, "totals")))
        print_tables(status);
    if (number_of(status, "replicas") > 1)
        print_partitions(json_object_get(status, "partitions"),
                         number_of(status, "num_partitions"));
    if (number_of(status, "num_observers") > 0)
        print_observers(json_object_get(status, "observers"), number_of(status, "num_observers"));
    print_numbers(json_object_get(status, "reported"));
}

static int complain(const pskv_error *error, int exit_status)
{
    fprintf(stderr, "pskv-scheduler: error: %s\n", error->message);
    return exit_status;
}

int pskv_status_command(int count, char **words)
{
    pskv_arguments arguments = {.count = count, .words = words};
    flags given = {0};
    pskv_settings settings;
    pskv_error error;
    if (pskv_options_parse(flag_table, 0, &arguments, &given, &error) != PSKV_OK ||
        pskv_settings_load(NULL, &settings, &error) != PSKV_OK)
        return complain(&error, 2);
    if (arguments.help) {
        fputs(USAGE, stdout);
        pskv_options_help(flag_table, 0, stdout);
        return 0;
    }
    if (arguments.count != 1)
        return complain(&(pskv_error){.message = "status takes one URL: see status --help"}, 2);
    json_t *status;
    signal(SIGPIPE, SIG_IGN);
    if (pskv_fetch_status(arguments.words[0], &settings, &status, &error) != PSKV_OK)
        return complain(&error, 1);
    if (given.json) {
        json_dumpf(status, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(10));
        putchar('\n');
    } else {
        print_status(status);
    }
    bool failed = strcmp(text_of(status, "state"), "failed") == 0;
    json_decref(status);
    return failed;
}
