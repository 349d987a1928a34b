/* What all reports share: the label of a thread, and writing to a descriptor. */
#ifndef ST_DEBUG_OUTPUT_H
#define ST_DEBUG_OUTPUT_H

#include "core/vp.h"

/* The id with its punctuation, and a name in which every byte is escaped. */
constexpr size_t ST__LABEL_SIZE = 32 + 4 * ST__NAME_SIZE;

/* Stores `thread 7` or `thread 7 "name"` in `text`. */
void st__format_thread_label(const struct _st_thread *thread, char text[ST__LABEL_SIZE]);

/* Writes all `size` bytes. A green thread parks while a non-blocking `osfd` is not writable. */
int st__write_report(int osfd, const char *text, size_t size);

#endif
