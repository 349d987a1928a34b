# The core's benchmarks, and those of its peers that are installed.

CORE_BENCH := $(BUILD)/bench/core

BENCH_PROGRAMS += $(foreach name,threads yield players,$(CORE_BENCH)/$(name)-static $(CORE_BENCH)/$(name)-shared)

# The same object file, linked with ST 1.9 by path, because its libraries have the same names.
ST_PEER_DIR ?= /usr/lib
ifneq ($(wildcard $(ST_PEER_DIR)/libst.so.1.9),)
BENCH_PROGRAMS += $(CORE_BENCH)/threads-st-static $(CORE_BENCH)/threads-st-shared
endif

$(CORE_BENCH)/threads-st-static: $(ST_PEER_DIR)/libst.a
$(CORE_BENCH)/threads-st-shared: $(ST_PEER_DIR)/libst.so.1.9
$(CORE_BENCH)/threads-st-static $(CORE_BENCH)/threads-st-shared: \
		$(call objects,bench/core/threads.c) $(BENCH_HELPERS)
	@mkdir -p $(@D)
	$(CC) $(ST_LDFLAGS) -o $@ $(filter %.o,$^) $(filter-out %.o,$^) \
		-Wl,-z,noexecstack,--disable-new-dtags,-rpath,$(ST_PEER_DIR)

BENCH_PROGRAMS += $(if $(call have_boost,fiber),$(CORE_BENCH)/yield_boost)
$(CORE_BENCH)/yield_boost: LDLIBS += $(call boost_library,fiber) $(call boost_library,context)

BENCH_PROGRAMS += $(BUILD)/bench/examples/echo-shared $(CORE_BENCH)/echo_load $(CORE_BENCH)/echo_epoll
BENCH_PROGRAMS += $(if $(HAVE_GO),$(CORE_BENCH)/echo_go)
BENCH_PROGRAMS += $(if $(HAVE_LIBUV),$(CORE_BENCH)/echo_uv)
$(CORE_BENCH)/echo_uv: LDLIBS += -luv
