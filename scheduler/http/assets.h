/* The dashboard's files, which embed.py builds into the program. */
#pragma once

#include <stddef.h>

typedef struct pskv_asset {
    const char *name, *type;
    const unsigned char *bytes;
    size_t size;
} pskv_asset;

/* Ends with a row of zeroes. */
extern const pskv_asset pskv_assets[];
