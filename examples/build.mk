# Every NAME.c here is a program, built as $(BUILD)/examples/NAME. Another .mk file here may add
# link dependencies, or exclude an example whose package is missing:
#   $(BUILD)/examples/NAME: LDLIBS += -lfoo
#   EXAMPLES_MISSING += NAME

EXAMPLES_MISSING :=

include $(filter-out examples/build.mk,$(wildcard examples/*.mk))

EXAMPLES := $(filter-out $(EXAMPLES_MISSING),$(basename $(notdir $(wildcard examples/*.c))))

.PHONY: examples run

examples: $(addprefix $(BUILD)/examples/,$(EXAMPLES))

run: all ## start the echo server, and load it with thousands of clients
	@sh examples/run.sh $(BUILD)/examples

# libst.a is linked last, after any sibling archive that depends on it.
$(BUILD)/examples/%: $(BUILD)/obj/examples/%.o $(BUILD)/libst.a
	@mkdir -p $(@D)
	$(LINK) $(BUILD)/libst.a
