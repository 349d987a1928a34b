# Scalability benchmarks: every fast path at several sizes, with no peer.

SCALE_PROGRAMS := $(addprefix $(BUILD)/bench/scale/scale-,static shared)
BENCH_PROGRAMS += $(SCALE_PROGRAMS)

$(SCALE_PROGRAMS): $(call objects,$(addprefix bench/scale/,core.c io.c flow.c http.c))
