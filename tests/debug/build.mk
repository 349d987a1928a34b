DEBUG_SUITES := $(filter $(BUILD)/tests/debug/%,$(TEST_PROGRAMS))

$(DEBUG_SUITES): $(call objects,tests/debug/report.c tests/debug/borrowed_stack.c)
$(call objects,$(wildcard tests/debug/*.c tests/*.c)): ST_CFLAGS += -fasynchronous-unwind-tables

# The same injector as in tests/fault, whose own build.mk is read later.
$(BUILD)/tests/debug/fault_test: $(call objects,tests/fault/fault.c)
$(BUILD)/tests/debug/fault_test: LDLIBS += $(FAULT_WRAPPED:%=-Wl,--wrap=%) -Wl,--wrap=open_memstream
