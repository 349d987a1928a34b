/* The number of CPUs that the process can use. */
#ifndef ST_CPU_COUNT_H
#define ST_CPU_COUNT_H

/* Returns the smaller of the affinity mask's CPU count and the cgroup CPU limit; at least 1. */
int st__count_available_cpus(void);

/*
 * Returns the lowest CPU quota of the process's cgroups and their ancestors, rounded up to whole
 * CPUs, or INT_MAX if there is none. `root_directory` is prepended to /proc and to mount points.
 */
int st__get_cgroup_cpu_limit(const char *root_directory);

#endif
