/* A hash that is a stored format: it defines the ids of hashed features, the first values of rows
 * and the positions of readers. It must give the same on every host and in every release. */
#pragma once

#include <stddef.h>
#include <stdint.h>

uint64_t pskv_hash(const void *bytes, size_t size);
