/* Each unit test program defines its cases; main.c runs them, or those named as arguments. */
#pragma once

#include <CUnit/CUnit.h>
#include <string.h>

typedef struct unit_case {
    const char *name;
    void (*run)(void);
} unit_case;

#define UNIT_CASE(function) ((unit_case){#function, function})
#define UNIT_CASES(...)                                                                            \
    void unit_register(void)                                                                       \
    {                                                                                              \
        const unit_case cases[] = {__VA_ARGS__};                                                   \
        unit_add(cases, sizeof cases / sizeof cases[0]);                                           \
    }

void unit_register(void);
void unit_add(const unit_case *cases, size_t count);

#define ASSERT_CONTAINS(text, part) CU_ASSERT(unit_contains(text, part))
/* Prints both where `part` is missing. */
int unit_contains(const char *text, const char *part);
