/* Maps, populates and discards anonymous memory, whether or not mlockall() applies to it. */
#include "mapping.h"

#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

/* Linux's numbers for advice that is newer than many libcs' headers: 5.14 and 5.18. */
enum { ADVICE_POPULATE_WRITE = 23, ADVICE_DONTNEED_LOCKED = 24 };

constexpr int ANONYMOUS_FLAGS = MAP_PRIVATE | MAP_ANONYMOUS;

bool st__is_page_resident(void *page)
{
    unsigned char residency = 0;

    return mincore(page, 1, &residency) == 0 && (residency & 1);
}

bool st__are_new_mappings_populated(void)
{
    void *const page = mmap(nullptr, 1, PROT_READ | PROT_WRITE, ANONYMOUS_FLAGS, -1, 0);

    if (page == MAP_FAILED)
        return false;

    const bool is_populated = st__is_page_resident(page);

    munmap(page, 1);
    return is_populated;
}

void *st__map_sparse(void *address, size_t size, int flags, bool would_populate)
{
    void *const memory = mmap(address, size, would_populate ? PROT_NONE : PROT_READ | PROT_WRITE,
                              ANONYMOUS_FLAGS | flags, -1, 0);

    if (memory == MAP_FAILED)
        return nullptr;
    madvise(memory, size, MADV_NOHUGEPAGE);
    if (!would_populate)
        return memory;

    /* With MLOCK_ONFAULT, neither this mprotect() nor a guard's eviction populates anything. */
    mlock2(memory, size, MLOCK_ONFAULT);
    if (mprotect(memory, size, PROT_READ | PROT_WRITE) == 0)
        return memory;
    if (!(flags & MAP_FIXED))
        munmap(memory, size);
    return nullptr;
}

bool st__discard_pages(void *start, void *end)
{
    const uintptr_t page_mask = (uintptr_t)sysconf(_SC_PAGESIZE) - 1;
    char *const first = (char *)start + (-(uintptr_t)start & page_mask);
    const char *const limit = (char *)end - ((uintptr_t)end & page_mask);

    return first >= limit || madvise(first, (size_t)(limit - first), MADV_DONTNEED) == 0 ||
           madvise(first, (size_t)(limit - first), ADVICE_DONTNEED_LOCKED) == 0;
}

void st__populate_pages(char *start, const char *end)
{
    if (madvise(start, (size_t)(end - start), ADVICE_POPULATE_WRITE) < 0)
        for (volatile char *page = start; page < end; page += sysconf(_SC_PAGESIZE))
            *page = 0;
}
