TEST_MISSING += $(call hook_needs,spdlog,spdlog/version.h,libspdlog-dev)
$(HOOK_TESTS)/spdlog_test: LDLIBS += -lspdlog -lfmt
