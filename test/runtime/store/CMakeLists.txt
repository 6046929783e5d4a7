gradwire_test(store_test
  SOURCES checkpoint_test.cpp model_test.cpp service_test.cpp simulation_test.cpp unbounded_test.cpp
  USES hwy::hwy test_support)
