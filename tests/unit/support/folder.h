/* A scratch folder. */
#pragma once

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/unit/support/unit.h"

static char folder[] = "/tmp/pskv-test-XXXXXX";

static inline void make_folder(void)
{
    memset(folder + sizeof folder - 7, 'X', 6);
    CU_ASSERT_FATAL(mkdtemp(folder) != NULL);
}

static inline int remove_one(const char *path, const struct stat *facts, int kind, struct FTW *at)
{
    (void)facts, (void)kind, (void)at;
    return remove(path);
}

static inline void remove_folder(void)
{
    CU_ASSERT(nftw(folder, remove_one, 8, FTW_DEPTH | FTW_PHYS) == 0);
}
