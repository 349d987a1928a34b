/* The only flow/ header besides st_flow.h that the layers above may include. */
#ifndef ST_FLOW_INTERNAL_H
#define ST_FLOW_INTERNAL_H

#include "group.h"        /* the groups that a thread owns */
#include "lookup_error.h" /* classifying a failed DNS lookup */
#include "offload.h"      /* the thread pool, with a choice of abort mask */
#include "vp_group.h"     /* settings that started VPs inherit */
#include "vp_local.h"     /* objects that belong to one VP */

#endif
