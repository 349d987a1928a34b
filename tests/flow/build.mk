FLOW_WRAPPED := $(shell sed -n 's/^WRAP.\([a-z_]*\),.*/\1/p' tests/flow/allocation_failure_test.c)
$(BUILD)/tests/flow/allocation_failure_test: LDLIBS += $(FLOW_WRAPPED:%=-Wl,--wrap=%)

# Like core/exception_test, it needs a C++ compiler.
TEST_PROGRAMS += $(BUILD)/tests/flow/exception_test
TEST_MISSING += $(if $(filter core/exception_test:%,$(TEST_MISSING)),flow/exception_test:g++)
$(BUILD)/tests/flow/exception_test: LINK = $(CXX) $(ST_LDFLAGS) -o $@ $^ $(LDLIBS)
