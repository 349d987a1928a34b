# The live example's suites. Those of its parts link them.

$(addprefix $(BUILD)/tests/live/,flv_test timeline_test flv_fuzz): \
	$(call objects,examples/live/config_cache.c examples/live/flv.c examples/live/timeline.c)
