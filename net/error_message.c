/* Each thread's message for its last failure, allocated on first use. */
#include "error_message.h"

#include "core/runtime.h"
#include "st_net.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Stored at the end of the thread's cleanup list, behind the cleanups of calls in progress. */
struct error_message {
    struct st__cleanup cleanup;
    bool was_returned;     /* by st_error_text() */
    uint64_t switch_count; /* st__get_switch_count() at that time */
    char text[400];        /* fits the longest host name and a sentence */
};

static void free_message(struct st__cleanup *cleanup)
{
    free(ST__CONTAINER_OF(cleanup, struct error_message, cleanup));
}

static struct error_message *get_thread_message(bool create)
{
    if (!st__vp)
        return nullptr;

    struct st__cleanup **const link =
        st__cleanup_find_link(st__get_thread_cleanups(st__get_current_thread()), free_message);

    if (*link)
        return ST__CONTAINER_OF(*link, struct error_message, cleanup);

    struct error_message *const message = create ? malloc(sizeof *message) : nullptr;

    if (message)
        st__cleanup_push(link, &message->cleanup, free_message);
    return message;
}

int st__fail_with_message(int error, const char *format, ...)
{
    /* Any call can fail with these, and strerror() describes them fully. */
    const bool is_resource_error = error == ENOMEM || error == EMFILE || error == ENFILE;
    struct error_message *const message = is_resource_error ? nullptr : get_thread_message(true);
    char text[sizeof message->text]; /* an argument may point to message->text */
    va_list arguments;

    if (!message)
        return st__fail(error);
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);

    /* The text quotes untrusted input, and may be written to a log or a terminal. */
    for (char *next = text; *next; next++)
        if ((unsigned char)*next < ' ' || *next == '\x7f')
            *next = '?';
    memcpy(message->text, text, strlen(text) + 1);
    message->was_returned = false;
    errno = *st__get_errno_with_message(st__get_current_thread()) = error;
    return -1;
}

/* A failure outside the library can set the same errno, so a message expires at a switch. */
const char *st_error_text(void)
{
    const int error = errno;
    struct error_message *const message = get_thread_message(false);

    if (message && error && *st__get_errno_with_message(st__get_current_thread()) == error &&
        (!message->was_returned || message->switch_count == st__get_switch_count())) {
        message->was_returned = true;
        message->switch_count = st__get_switch_count();
        return message->text;
    }

    const char *text;

    ST__PRESERVE_ERRNO
        text = strerror(error);
    return text;
}
