/* The cgroup CPU limit, read from a mock of /proc and /sys in a temporary directory. */
#include "cpu_count.h"
#include "flow.h"

#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>

static char root_directory[] = "/tmp/libst-test-XXXXXX";

static int remove_entry(const char *path, const struct stat *, int, struct FTW *)
{
    return remove(path);
}

static void remove_root_directory(void)
{
    nftw(root_directory, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

static void create_root_directory(void)
{
    CHECK(mkdtemp(root_directory));
    OK(atexit(remove_root_directory));
}

static void write_file(const char *name, const char *text)
{
    char path[256];

    snprintf(path, sizeof path, "%s/%s", root_directory, name);
    for (char *slash = path + strlen(root_directory); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        CHECK(mkdir(path, 0700) == 0 || errno == EEXIST);
        *slash = '/';
    }

    FILE *const file = fopen(path, "w");

    CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static int get_limit(void)
{
    return st__get_cgroup_cpu_limit(root_directory);
}

BARE_TEST(a_v2_quota_is_rounded_up_and_an_invalid_one_is_ignored)
{
    static const struct {
        const char *text;
        int expected;
    } cases[] = {
        {"1000 100000\n", 1},    {"100000 100000\n", 1}, {"150000 100000\n", 2},
        {"150000 50000\n", 3},   {"", INT_MAX},          {"max 100000\n", INT_MAX},
        {"100000 0\n", INT_MAX}, {"100000\n", INT_MAX},  {"99999999999999999999 1\n", INT_MAX},
    };

    create_root_directory();
    CHECK_EQ(get_limit(), INT_MAX);
    write_file("proc/self/cgroup", "malformed\n0::/\n");
    for (int i = 0; i < COUNT(cases); i++) {
        write_file("sys/fs/cgroup/cpu.max", cases[i].text);
        CHECK_EQ(get_limit(), cases[i].expected);
    }
}

BARE_TEST(the_lowest_quota_among_the_ancestors_applies)
{
    create_root_directory();
    write_file("proc/self/cgroup", "0::/pods/pod:1/container\n");
    write_file("sys/fs/cgroup/pods/sibling/cpu.max", "100000 100000\n");
    write_file("sys/fs/cgroup/pods/pod:1/container/cpu.max", "600000 100000\n");
    write_file("sys/fs/cgroup/pods/pod:1/cpu.max", "max 100000\n");
    CHECK_EQ(get_limit(), 6);
    write_file("sys/fs/cgroup/pods/cpu.max", "400000 100000\n");
    write_file("sys/fs/cgroup/cpu.max", "800000 100000\n");
    CHECK_EQ(get_limit(), 4);
    write_file("proc/self/cgroup", "0::/../outside\n");
    CHECK_EQ(get_limit(), INT_MAX);
}

BARE_TEST(a_v1_hierarchy_is_found_through_mountinfo)
{
    create_root_directory();
    write_file("proc/self/cgroup", "4:cpuset:/other\n3:cpu,cpuacct:/docker/a/app\n0::/\n");
    write_file("proc/self/mountinfo",
               "malformed\n"
               "30 20 0:7 / /cpuset rw - cgroup cgroup rw,cpuset\n"
               "31 20 0:8 /docker/a /cg\\040v1 rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n");
    write_file("cpuset/cpu.cfs_quota_us", "100000\n");
    write_file("cpuset/cpu.cfs_period_us", "100000\n");
    write_file("cg v1/cpu.cfs_quota_us", "-1\n");
    write_file("cg v1/cpu.cfs_period_us", "100000\n");
    CHECK_EQ(get_limit(), INT_MAX);
    write_file("cg v1/app/cpu.cfs_quota_us", "250000\n");
    write_file("cg v1/app/cpu.cfs_period_us", "100000\n");
    CHECK_EQ(get_limit(), 3);
    write_file("cg v1/cpu.cfs_quota_us", "200000\n");
    CHECK_EQ(get_limit(), 2);
}
