# Tail latency benchmarks. The echo servers are those of bench/core.

LATENCY_BENCH := $(BUILD)/bench/latency

BENCH_PROGRAMS += $(addprefix $(LATENCY_BENCH)/,paced timers-static timers-shared)
BENCH_PROGRAMS += $(if $(HAVE_GO),$(LATENCY_BENCH)/timers_go)
BENCH_PROGRAMS += $(if $(HAVE_LIBUV),$(LATENCY_BENCH)/timers_uv)
$(LATENCY_BENCH)/timers_uv: LDLIBS += -luv
