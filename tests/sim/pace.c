#include "tests/sim/pace.h"

#include "server/store/budget.h"
#include "server/store/copying.h"
#include "server/table/expiry.h"

#define LITTLE_BYTES 100

bool sim_copies_slowly, sim_sweeps_slowly, sim_pins_little;

/* The linker puts these in the way of the server's calls. */
#define INTERPOSE(name)                                                                            \
    __typeof__(name) real_##name __asm__("__real_" #name), slow_##name __asm__("__wrap_" #name)
INTERPOSE(pskv_copying_step);
INTERPOSE(pskv_expiry_keep_pace);
INTERPOSE(pskv_budget_pins_too_much);

bool slow_pskv_copying_step(pskv_copying *self, pskv_chunk_store *store, pskv_codec *codec)
{
    const pskv_key_spec *spec = store->spec;
    pskv_key_spec smaller = *spec;
    smaller.chunk_elements = 1;
    store->spec = sim_copies_slowly && spec->table ? &smaller : spec;
    bool has_more = real_pskv_copying_step(self, store, codec);
    store->spec = spec;
    return has_more;
}

void slow_pskv_expiry_keep_pace(pskv_row_store *store, size_t num_ids)
{
    if (!sim_sweeps_slowly)
        real_pskv_expiry_keep_pace(store, num_ids);
}

bool slow_pskv_budget_pins_too_much(const pskv_budget *budget)
{
    return sim_pins_little ? budget->pinned_bytes > LITTLE_BYTES
                           : real_pskv_budget_pins_too_much(budget);
}
