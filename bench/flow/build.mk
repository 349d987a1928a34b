# Flow's benchmarks, and those of its peers that are installed.

FLOW_BENCH := $(BUILD)/bench/flow

BENCH_PROGRAMS += $(FLOW_BENCH)/flow-static $(FLOW_BENCH)/flow-shared
BENCH_PROGRAMS += $(if $(HAVE_GO),$(FLOW_BENCH)/flow_go)

BENCH_PROGRAMS += $(if $(HAVE_LIBUV),$(FLOW_BENCH)/offload_uv)
$(FLOW_BENCH)/offload_uv: LDLIBS += -luv

BENCH_PROGRAMS += $(if $(call have_boost,context),$(FLOW_BENCH)/generator_boost)
$(FLOW_BENCH)/generator_boost: LDLIBS += $(call boost_library,context)
