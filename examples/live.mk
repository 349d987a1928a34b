LIVE_OBJECTS := $(call objects,$(wildcard examples/live/*.c))

$(BUILD)/examples/live $(BUILD)/bench/examples/live-shared: $(LIVE_OBJECTS)
