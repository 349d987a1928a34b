# The benchmarks of stack memory, and those of their peers that are installed.

MEMORY_BENCH := $(BUILD)/bench/memory

BENCH_PROGRAMS += $(MEMORY_BENCH)/stacks-static $(if $(HAVE_GO),$(MEMORY_BENCH)/stacks_go)

# core/build.mk sets ST_PEER_DIR.
BENCH_PROGRAMS += $(if $(wildcard $(ST_PEER_DIR)/libst.so.1.9),$(MEMORY_BENCH)/stacks-st)
$(MEMORY_BENCH)/stacks-st: $(call objects,bench/memory/stacks.c) $(BENCH_HELPERS) $(ST_PEER_DIR)/libst.a
	@mkdir -p $(@D)
	$(CC) $(ST_LDFLAGS) -o $@ $^ -Wl,-z,noexecstack
