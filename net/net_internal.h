/* What net/ offers to the layers above it, beside st_net.h. They include no other header of it. */
#ifndef ST_NET_INTERNAL_H
#define ST_NET_INTERNAL_H

#include "address.h"       /* socket options */
#include "error_message.h" /* error messages for st_error_text() */
#include "stream.h"        /* a stream's buffers, and the transport interface */
#include "stream_gate.h"   /* waiting at the CPU gate on behalf of a stream */

#endif
