REGISTER_SUITES := $(addprefix $(BUILD)/tests/ports/,switch_test unwind_test)

$(REGISTER_SUITES): $(call objects,tests/ports/register_check.c tests/ports/registers.S)
$(REGISTER_SUITES): LDLIBS += -lm
$(BUILD)/tests/ports/dlopen_test: LDLIBS += -ldl
$(call objects,tests/ports/unwind_test.c): ST_CFLAGS += -fasynchronous-unwind-tables

# musl-gcc has only glibc's unwinder, which it cannot link.
TEST_MISSING += $(shell $(CC) -shared -Wl,-z,defs,-u,_Unwind_Backtrace -o /dev/null -xc /dev/null \
	2>/dev/null || echo ports/unwind_test:libgcc)
