/* Anonymous mappings for stacks and their metadata, which also stay sparse under mlockall(). */
#ifndef ST_MAPPING_H
#define ST_MAPPING_H

#include <stddef.h>

/* Returns true if the kernel populates each new mapping, as after mlockall(MCL_FUTURE). */
bool st__are_new_mappings_populated(void);

/*
 * Maps `size` writable bytes without populating them, with the additional mmap() `flags`.
 * `would_populate` is st__are_new_mappings_populated(). Returns nullptr on failure.
 */
void *st__map_sparse(void *address, size_t size, int flags, bool would_populate);

/* Frees the whole pages in [start, end), even if they are locked. They then read as zeros. */
bool st__discard_pages(void *start, void *end);

/* Makes the pages in [start, end) resident. Both are page-aligned, and the contents are unused. */
void st__populate_pages(char *start, const char *end);

bool st__is_page_resident(void *page);

#endif
