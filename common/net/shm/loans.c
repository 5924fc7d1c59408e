#include "common/net/shm/loans.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/net/shm/memfd.h"

struct pskv_loans {
    int file;
    pskv_buffer *mapping; /* of the whole file, as long as it was then; NULL before the first use */
};

typedef struct loan {
    pskv_buffer buffer;
    pskv_buffer *mapping;
    uint64_t reply_address;
} loan;

pskv_loans *pskv_loans_open(int file)
{
    if (!pskv_memfd_cannot_shrink(file)) {
        close(file);
        return NULL;
    }
    pskv_loans *loans = pskv_memory_new(1, sizeof *loans);
    loans->file = file;
    return loans;
}

void pskv_loans_close(pskv_loans *loans)
{
    if (!loans)
        return;
    pskv_buffer_unref(loans->mapping);
    close(loans->file);
    free(loans);
}

static void release_mapping(pskv_buffer *mapping)
{
    munmap(mapping->data, mapping->size);
    free(mapping);
}

static bool holds(const pskv_buffer *mapping, uint64_t offset, size_t size)
{
    return mapping && offset <= mapping->size && size <= mapping->size - offset;
}

static void map_anew(pskv_loans *loans)
{
    struct stat status;
    if (fstat(loans->file, &status) != 0)
        return;
    size_t size = (size_t)status.st_size;
    void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, loans->file, 0);
    if (data == MAP_FAILED)
        return;
    pskv_buffer_unref(loans->mapping);
    loans->mapping = pskv_memory_new(1, sizeof *loans->mapping);
    *loans->mapping =
        (pskv_buffer){.references = 1, .data = data, .size = size, .release = release_mapping};
}

static void release_loan(pskv_buffer *buffer)
{
    pskv_buffer_unref(((loan *)buffer)->mapping);
    free(buffer);
}

pskv_buffer *pskv_loans_take(pskv_loans *loans, const pskv_loan *terms, size_t size)
{
    uint64_t last = PSKV_MAX(terms->offset, terms->reply_address ? terms->reply_offset : 0);
    if (!holds(loans->mapping, last, size))
        map_anew(loans);
    if (!holds(loans->mapping, last, size))
        return NULL;
    loan *new = pskv_memory_new(1, sizeof *new);
    new->mapping = pskv_buffer_ref(loans->mapping);
    new->reply_address = terms->reply_address;
    new->buffer = (pskv_buffer){.references = 1,
                                .lent = true,
                                .data = new->mapping->data + terms->offset,
                                .size = size,
                                .release = release_loan};
    if (terms->reply_address)
        new->buffer.reply = new->mapping->data + terms->reply_offset;
    return &new->buffer;
}

uint64_t pskv_loans_reply_address(pskv_slice bytes)
{
    const loan *own = (const loan *)bytes.owner;
    if (!own || own->buffer.release != release_loan || !own->reply_address)
        return 0;
    size_t offset = (uintptr_t)bytes.data - (uintptr_t)own->buffer.reply;
    return offset < own->buffer.size ? own->reply_address + offset : 0;
}
