#include "common/base/cgroup.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOUNT "/sys/fs/cgroup"

static bool is_listed(const char *name, char *list)
{
    for (const char *each; (each = strsep(&list, ","));)
        if (strcmp(each, name) == 0)
            return true;
    return false;
}

void pskv_cgroup_walk(const char *controller, void (*visit)(pskv_cgroup group, void *context),
                      void *context)
{
    FILE *groups = fopen("/proc/self/cgroup", "re");
    if (!groups)
        return;
    /* A line is NUMBER:CONTROLLERS:PATH, with no controllers for version 2. */
    for (char line[PATH_MAX]; fgets(line, sizeof line, groups);) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *path = strsep(&rest, "\n");
        bool is_version_1 = path && controllers[0];
        if (!path || (is_version_1 && !is_listed(controller, controllers)))
            continue;
        /* In a container the path may be the host's, and only its end, the mount, may exist. */
        char *end = path + (strcmp(path, "/") == 0 ? 0 : strlen(path));
        for (char *cut = end; cut; cut = strrchr(path, '/')) {
            *cut = '\0';
            char directory[PATH_MAX + 64];
            snprintf(directory, sizeof directory, MOUNT "/%s%s", is_version_1 ? controller : ".",
                     path);
            visit((pskv_cgroup){directory, is_version_1}, context);
        }
    }
    fclose(groups);
}

uint64_t pskv_cgroup_number(const char *directory, const char *file, const char *prefix,
                            size_t index)
{
    char name[PATH_MAX + 128], line[256];
    snprintf(name, sizeof name, "%s/%s", directory, file);
    FILE *lines = fopen(name, "re");
    if (!lines)
        return PSKV_UNLIMITED;
    char *word = NULL, *rest;
    while (!word && fgets(line, sizeof line, lines))
        if (strncmp(line, prefix, strlen(prefix)) == 0)
            word = strtok_r(line + strlen(prefix), " \n", &rest);
    fclose(lines);
    for (; word && index > 0; index--)
        word = strtok_r(NULL, " \n", &rest);
    return word && isdigit((unsigned char)word[0]) ? strtoull(word, NULL, 10) : PSKV_UNLIMITED;
}
