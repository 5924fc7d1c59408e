#include "server/backup_links.h"

#include <string.h>

void pskv_backup_links_dial_anew(pskv_backup_links *links, uint32_t server)
{
    pskv_backup_link *link = &links->by_server[server];
    links->num_dials += !link->must_dial;
    link->must_dial = true;
    link->is_up = false;
}

void pskv_backup_links_use(pskv_backup_links *links, const pskv_route *route)
{
    pskv_backup_link *link = &links->by_server[route->server];
    if (link->route.port != route->port || strcmp(link->route.address, route->address) != 0)
        pskv_backup_links_dial_anew(links, route->server);
    link->route = *route;
    link->num_users++;
}

void pskv_backup_links_leave(pskv_backup_links *links, uint32_t server)
{
    if (--links->by_server[server].num_users > 0)
        return;
    links->by_server[server].route.port = 0;
    pskv_backup_links_dial_anew(links, server);
}

bool pskv_backup_links_next_dial(pskv_backup_links *links, pskv_route *route)
{
    for (pskv_backup_link *link = links->by_server; links->num_dials > 0; link++) {
        if (link->must_dial) {
            link->must_dial = false;
            links->num_dials--;
            *route = link->route;
            return true;
        }
    }
    return false;
}
