TEST_MISSING += $(call hook_needs,sqlite,sqlite3.h,libsqlite3-dev)
$(HOOK_TESTS)/sqlite_test: LDLIBS += -lsqlite3
