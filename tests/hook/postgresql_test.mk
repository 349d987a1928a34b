TEST_MISSING += $(call hook_needs,postgresql,postgresql/libpq-fe.h,libpq-dev)
$(HOOK_TESTS)/postgresql_test: $(HOOK_SERVER)
$(HOOK_TESTS)/postgresql_test: LDLIBS += -lpq
