$(HOOK_TESTS)/cxx_test: LDLIBS += -latomic
