# Helper programs for the suite that runs the examples of State Threads 1.9.

DROPIN_TOOLS := $(addprefix $(BUILD)/tests/dropin/,reserve_port http_load_client)
TEST_NEEDS += $(DROPIN_TOOLS)

$(DROPIN_TOOLS): $(BUILD)/%: $(BUILD)/obj/%.o $(BUILD)/libst.a
	@mkdir -p $(@D)
	$(LINK)
