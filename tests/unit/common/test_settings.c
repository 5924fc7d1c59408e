#include <stdlib.h>
#include <unistd.h>

#include "common/config/settings.h"
#include "tests/unit/support/unit.h"

#define SECRET "0123456789abcdef0123456789abcdef"

static pskv_settings settings;
static pskv_error error;

static pskv_status load(const char *const *overrides)
{
    error = (pskv_error){0};
    clearenv();
    pskv_status status = pskv_settings_load(overrides, &settings, &error);
    return status != PSKV_OK ? status : pskv_settings_finish(&settings, PSKV_SERVER, &error);
}
#define LOAD(...) load((const char *const[]){__VA_ARGS__, NULL})

static void reads_sizes_numbers_and_choices(void)
{
    CU_ASSERT_FATAL(LOAD("PSKV_CHUNK_BYTES=1.5 MiB", "PSKV_HOLD_BYTES=2g", "PSKV_TIMEOUT=2.5",
                         "PSKV_TRANSPORT=TCP", "PSKV_CHECK_FINITE=off",
                         "PSKV_JOB=", "PSKV_SERVER_PORTS=9100-9107") == PSKV_OK);
    CU_ASSERT_EQUAL(settings.chunk_bytes, 3 << 19);
    CU_ASSERT_EQUAL(settings.hold_bytes, INT64_C(2) << 30);
    CU_ASSERT_EQUAL(settings.patience.silence_us, 2500000);
    CU_ASSERT_EQUAL(settings.patience.join_us, 25000000);
    CU_ASSERT(settings.tcp_only && !settings.check_finite && !settings.job);
    CU_ASSERT(settings.first_server_port == 9100 && settings.last_server_port == 9107);
    CU_ASSERT_FALSE(pskv_settings_name_a_job(&settings));
}

static void names_what_is_wrong(void)
{
    static const char *const cases[][2] = {
        {"PSKV_TIMEOUT=soon", "PSKV_TIMEOUT: expected a number"},
        {"PSKV_TIMEOUT=nan", "found \"nan\""},
        {"DMLC_NUM_WORKER=2.5", "expected a whole number from 1"},
        {"DMLC_NUM_WORKER=0", "expected a whole number from 1"},
        {"PSKV_CHUNK_BYTES=1 parsec", "expected a size"},
        {"PSKV_SECURITY=tls", "auto|encrypt|auth|none"},
        {"PSKV_SERVER_PORTS=9107-9100", "a range such as"},
        {"PSKV_TIMEOUTT=1", "did you mean PSKV_TIMEOUT?"},
        {"PSKV_SECRET=hunter2", "openssl rand -hex 32"},
        {"PSKV_SECRET_FILE=/nonexistent/secret", "/nonexistent/secret: No such file"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        CU_ASSERT_EQUAL(LOAD(cases[i][0]), PSKV_ERR_CONFIG);
        ASSERT_CONTAINS(error.message, cases[i][1]);
        CU_ASSERT_PTR_NULL(strstr(error.message, "hunter2"));
    }
}

static void a_secret_file_may_come_from_any_editor(void)
{
    static const char *const texts[] = {SECRET, SECRET "\n", "\xEF\xBB\xBF " SECRET "\r\n\r\n"};
    for (size_t i = 0; i < sizeof texts / sizeof *texts; i++) {
        char setting[] = "PSKV_SECRET_FILE=/tmp/pskv-secret-XXXXXX";
        char *path = strchr(setting, '=') + 1;
        int file = mkstemp(path);
        CU_ASSERT_FATAL(file >= 0 && write(file, texts[i], strlen(texts[i])) > 0);
        close(file);
        CU_ASSERT_EQUAL(LOAD(setting), PSKV_OK);
        CU_ASSERT_STRING_EQUAL(settings.secret_text, SECRET);
        unlink(path);
    }
}

static void flags_override_variables_and_get_suggestions(void)
{
    CU_ASSERT_FATAL(LOAD("DMLC_NUM_WORKER=2") == PSKV_OK);
    char *words[] = {(char[]){"--num-workers=5"}, (char[]){"rest"}, (char[]){"--server-threads"},
                     (char[]){"3"}};
    pskv_arguments arguments = {.count = 4, .words = words};
    unsigned server = 1u << PSKV_SERVER;
    CU_ASSERT_EQUAL(pskv_options_parse(pskv_settings_table, server, &arguments, &settings, &error),
                    PSKV_OK);
    CU_ASSERT(settings.num_workers == 5 && settings.server_threads == 3 && arguments.count == 1);
    CU_ASSERT_STRING_EQUAL(words[0], "rest");
    CU_ASSERT_EQUAL(pskv_settings_finish_job(&settings, PSKV_SERVER, &error), PSKV_ERR_CONFIG);
    ASSERT_CONTAINS(error.message, "set DMLC_NUM_SERVER, DMLC_PS_ROOT_URI, DMLC_PS_ROOT_PORT");

    words[0] = (char[]){"--server-treads=1"};
    CU_ASSERT_EQUAL(pskv_options_parse(pskv_settings_table, server, &arguments, &settings, &error),
                    PSKV_ERR_CONFIG);
    ASSERT_CONTAINS(error.message, "did you mean --server-threads?");
}

UNIT_CASES(UNIT_CASE(reads_sizes_numbers_and_choices), UNIT_CASE(names_what_is_wrong),
           UNIT_CASE(a_secret_file_may_come_from_any_editor),
           UNIT_CASE(flags_override_variables_and_get_suggestions))
