/* Settings that the VPs of st_vp_run() inherit from the VP that starts them. */
#ifndef ST_VP_GROUP_H
#define ST_VP_GROUP_H

/*
 * Makes each VP that the calling OS thread starts from now on call `initialize`, which may be
 * nullptr, before its task. If that returns -1, st_vp_run() fails with its errno.
 */
void st__set_vp_initializer(int (*initialize)(void));

#endif
