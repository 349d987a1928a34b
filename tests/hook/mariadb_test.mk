TEST_MISSING += $(call hook_needs,mariadb,mariadb/mysql.h,libmariadb-dev)
$(HOOK_TESTS)/mariadb_test: $(HOOK_SERVER)
$(HOOK_TESTS)/mariadb_test: LDLIBS += -lmariadb
