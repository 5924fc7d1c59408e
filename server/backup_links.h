/* A server's links to the servers that have the backups of its partitions. There is one to each,
 * however many partitions use it. */
#pragma once

#include "common/wire/control.h"

typedef struct pskv_backup_link {
    pskv_route route; /* its port is 0 while no partition uses it */
    uint32_t num_users;
    bool is_up, must_dial;
} pskv_backup_link;

typedef struct pskv_backup_links {
    pskv_backup_link *by_server;
    size_t num_dials;
} pskv_backup_links;

/* One more partition uses the link to this server, or one fewer. */
void pskv_backup_links_use(pskv_backup_links *links, const pskv_route *route);
void pskv_backup_links_leave(pskv_backup_links *links, uint32_t server);
void pskv_backup_links_dial_anew(pskv_backup_links *links, uint32_t server);
/* The next link to dial anew, or to drop if the route's port is 0. */
bool pskv_backup_links_next_dial(pskv_backup_links *links, pskv_route *route);
