# The live example's load generator and baseline server.

BENCH_PROGRAMS += $(BUILD)/bench/examples/live-shared $(addprefix $(BUILD)/bench/live/,load floor)

$(BUILD)/bench/live/load: $(call objects,bench/live/http.c bench/live/rtmp.c)
