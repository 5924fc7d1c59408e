/* The trainer's checkpoints: what a worker saves beside the keys, so as to go on where it was. */
#pragma once

#include "worker/cli/course.h"

/* Once the keys exist: checks the directory and, with --resume, restores its newest
 * checkpoint and moves the course to where that was saved. */
pskv_status pskv_bookmark_open(pskv_course *course, const pskv_pupil *pupil, pskv_error *error);
/* A collective. */
pskv_status pskv_bookmark_save(pskv_course *course, const pskv_pupil *pupil, pskv_error *error);
