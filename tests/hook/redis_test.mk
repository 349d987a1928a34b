TEST_MISSING += $(call hook_needs,redis,hiredis/hiredis.h,libhiredis-dev)
$(HOOK_TESTS)/redis_test: $(HOOK_SERVER)
$(HOOK_TESTS)/redis_test: LDLIBS += -lhiredis
