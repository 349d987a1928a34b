/* Counts usable CPUs from the affinity mask and from cgroup v1 and v2 quotas; see cgroups(7). */
#include "cpu_count.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

constexpr int MAX_CPU_COUNT = 8192; /* Linux's largest NR_CPUS */

/* The process's cgroup in one hierarchy. */
struct cgroup {
    const char *root_directory;
    const char *path;
    bool is_v2;
};

static int get_minimum(int a, int b)
{
    return a < b ? a : b;
}

static FILE *open_file(const char *directory, const char *name)
{
    char *path;

    if (asprintf(&path, "%s/%s", directory, name) < 0)
        return nullptr;

    FILE *const file = fopen(path, "re");

    free(path);
    return file;
}

/* Returns the number in the file's field `field_index`, or 0 if that is missing or is "max". */
static long long read_number(const char *directory, const char *name, int field_index)
{
    FILE *const file = open_file(directory, name);
    char line[64], *next = line;
    long long number = 0;

    if (!file)
        return 0;
    if (fgets(line, sizeof line, file))
        for (int i = 0; i <= field_index; i++)
            number = strtoll(next, &next, 10);
    fclose(file);
    return number;
}

static int read_cpu_limit(const char *directory, bool is_v2)
{
    const long long quota_us = read_number(directory, is_v2 ? "cpu.max" : "cpu.cfs_quota_us", 0);

    if (quota_us <= 0)
        return INT_MAX;

    const long long period_us = is_v2 ? read_number(directory, "cpu.max", 1)
                                      : read_number(directory, "cpu.cfs_period_us", 0);

    if (period_us <= 0 || quota_us / period_us >= INT_MAX)
        return INT_MAX;
    return (int)((quota_us - 1) / period_us + 1);
}

/* Returns the part of `path` below the directory `prefix`, or nullptr if it is not in there. */
static const char *strip_directory(const char *path, const char *prefix)
{
    const size_t length = strcmp(prefix, "/") == 0 ? 0 : strlen(prefix);

    if (strncmp(path, prefix, length) != 0 || (path[length] != '/' && path[length] != '\0'))
        return nullptr;
    return path + length;
}

/* Returns the lowest limit from the cgroup up to `mount_root`, which is at `mount_point`. */
static int read_mount_limit(const struct cgroup *cgroup, const char *mount_root,
                            const char *mount_point)
{
    const char *const path = strip_directory(cgroup->path, mount_root);
    int limit = INT_MAX;
    char *directory;

    /* A path that starts with "/.." is outside the cgroup namespace. */
    if (!path || strip_directory(path, "/..") ||
        asprintf(&directory, "%s%s%s", cgroup->root_directory, mount_point, path) < 0)
        return limit;

    char *const suffix = directory + strlen(directory) - strlen(path);

    for (char *end = strchr(suffix, '\0'); end; end = strrchr(suffix, '/')) {
        *end = '\0';
        limit = get_minimum(limit, read_cpu_limit(directory, cgroup->is_v2));
    }
    free(directory);
    return limit;
}

/* `names` is a comma-separated list, and is overwritten. */
static bool has_cpu_controller(char *names)
{
    while (names)
        if (strcmp(strsep(&names, ","), "cpu") == 0)
            return true;
    return false;
}

/* Skips `skip_count` fields of a mountinfo line, and returns the next with its \ooo decoded. */
static char *take_field(char **line, int skip_count)
{
    while (skip_count-- > 0)
        strsep(line, " ");

    char *const field = strsep(line, " \n");

    for (char *next = field; next && (next = strchr(next, '\\')); next++) {
        if (strspn(next + 1, "01234567") >= 3) {
            *next = (char)((next[1] - '0') * 64 + (next[2] - '0') * 8 + (next[3] - '0'));
            memmove(next + 1, next + 4, strlen(next + 4) + 1);
        }
    }
    return field;
}

/* Reads the standard mount point, and every other that mountinfo lists for the hierarchy. */
static int read_hierarchy_limit(const struct cgroup *cgroup)
{
    int limit =
        read_mount_limit(cgroup, "/", cgroup->is_v2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    FILE *const file = open_file(cgroup->root_directory, "proc/self/mountinfo");
    char *line = nullptr;

    if (!file)
        return limit;
    for (size_t capacity = 0; getline(&line, &capacity, file) > 0;) {
        char *mount_fields = line, *file_system_fields = strstr(line, " - ");
        const char *const type = take_field(&file_system_fields, 2);
        char *const options = take_field(&file_system_fields, 1);
        const char *const mount_root = take_field(&mount_fields, 3);
        const char *const mount_point = take_field(&mount_fields, 0);

        if (type && mount_point && strcmp(type, cgroup->is_v2 ? "cgroup2" : "cgroup") == 0 &&
            (cgroup->is_v2 || has_cpu_controller(options)))
            limit = get_minimum(limit, read_mount_limit(cgroup, mount_root, mount_point));
    }
    free(line);
    fclose(file);
    return limit;
}

int st__get_cgroup_cpu_limit(const char *root_directory)
{
    FILE *const file = open_file(root_directory, "proc/self/cgroup");
    char *line = nullptr;
    int limit = INT_MAX;

    if (!file)
        return limit;
    /* Each line is ID:CONTROLLERS:PATH. That of cgroup v2 names no controller. */
    for (size_t capacity = 0; getline(&line, &capacity, file) > 0;) {
        char *fields = line;

        strsep(&fields, ":");

        char *const controllers = strsep(&fields, ":");

        if (!fields)
            continue;

        const struct cgroup cgroup = {root_directory, strsep(&fields, "\n"), *controllers == '\0'};

        if (cgroup.is_v2 || has_cpu_controller(controllers))
            limit = get_minimum(limit, read_hierarchy_limit(&cgroup));
    }
    free(line);
    fclose(file);
    return limit;
}

int st__count_available_cpus(void)
{
    cpu_set_t masks[MAX_CPU_COUNT / CPU_SETSIZE];

    if (sched_getaffinity(0, sizeof masks, masks) < 0)
        return 1;
    return get_minimum(CPU_COUNT_S(sizeof masks, masks), st__get_cgroup_cpu_limit(""));
}
