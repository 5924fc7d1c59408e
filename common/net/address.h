/* Network addresses as users and peers name them. */
#pragma once

#include "common/net/net.h"

/* The numeric address of an interface, IPv4 for choice. The error lists the interfaces. */
pskv_status pskv_address_of_interface(const char *interface, char address[PSKV_ADDRESS_BYTES],
                                      pskv_error *error);
/* Whether a numeric address is in 127.0.0.0/8 (IPv4-mapped too) or is ::1. */
bool pskv_address_is_loopback(const char *address);
