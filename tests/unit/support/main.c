#include <CUnit/Basic.h>
#include <stdbool.h>
#include <stdio.h>

#include "tests/unit/support/unit.h"

static CU_pSuite suite;
static char **wanted;

void unit_add(const unit_case *cases, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        bool chosen = !*wanted;
        for (char **name = wanted; *name; name++)
            chosen |= strcmp(*name, cases[i].name) == 0;
        if (chosen)
            CU_add_test(suite, cases[i].name, cases[i].run);
    }
}

int unit_contains(const char *text, const char *part)
{
    if (strstr(text, part))
        return 1;
    printf("\n    expected \"%s\" in \"%s\"\n", part, text);
    return 0;
}

int main(int argc, char **argv)
{
    if (argc < 1 || CU_initialize_registry() != CUE_SUCCESS)
        return 1;
    wanted = argv + 1;
    suite = CU_add_suite(argv[0], NULL, NULL);
    unit_register();
    CU_basic_set_mode(CU_BRM_VERBOSE);
    CU_basic_run_tests();
    /* CUnit's own result is success even when assertions fail, or when nothing ran. */
    bool passed = CU_get_number_of_failure_records() == 0 && CU_get_number_of_tests_run() > 0;
    CU_cleanup_registry();
    return passed ? 0 : 1;
}
