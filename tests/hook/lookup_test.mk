$(HOOK_TESTS)/lookup_test: $(HOOK_TESTS)/libmock_resolver.so
$(HOOK_TESTS)/lookup_test: LDLIBS += -L$(HOOK_TESTS) -lmock_resolver -Wl,-rpath,'$$ORIGIN'

$(call objects,tests/hook/mock_resolver.c): ST_CFLAGS += -fPIC
$(HOOK_TESTS)/libmock_resolver.so: $(call objects,tests/hook/mock_resolver.c)
	@mkdir -p $(@D)
	$(CC) $(ST_LDFLAGS) -shared -o $@ $<
