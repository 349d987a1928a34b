TEST_MISSING += $(call hook_needs,kafka,librdkafka/rdkafka.h,librdkafka-dev)
$(HOOK_TESTS)/kafka_test: LDLIBS += -lrdkafka
