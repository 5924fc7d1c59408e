/* The largest models that the flags may ask for. */
#pragma once

#define PSKV_NETWORK_MAX_LAYERS 16
#define PSKV_MAX_FACTORS 1024
