TEST_MISSING += $(call hook_needs,curl,curl/curl.h,libcurl4-openssl-dev)
$(HOOK_TESTS)/curl_test: $(HOOK_SERVER)
$(HOOK_TESTS)/curl_test: LDLIBS += -lcurl
