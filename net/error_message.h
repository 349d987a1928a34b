/* Detailed error messages for st_error_text(). */
#ifndef ST_ERROR_MESSAGE_H
#define ST_ERROR_MESSAGE_H

/*
 * Sets errno to `error`, stores the formatted message, and returns -1. Run later cleanup under
 * ST__PRESERVE_ERRNO: st__fail() would discard the message.
 */
[[gnu::cold, gnu::format(printf, 2, 3)]] int st__fail_with_message(int error, const char *format,
                                                                   ...);

#endif
