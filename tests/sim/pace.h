/* Servers do to a small table at once what takes them many steps with a large one. These slow them
 * down, so that the simulation meets the states in between. */
#pragma once

#include <stdbool.h>

/* A primary waits for its new backup after each row, and after each shard of candidates.
 * meson.build has server/replica/primary.c read this too. */
extern bool sim_copies_slowly;
/* What has expired stays until it is named or saved, or room is short. */
extern bool sim_sweeps_slowly;
/* Views have hardly any room, so workers wait for a save, and backups give its instant up. */
extern bool sim_pins_little;
