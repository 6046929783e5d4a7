gradwire_test(fuzz_test
  SOURCES checkpoint_fuzz.cpp message_fuzz.cpp mutator.cpp text_fuzz.cpp
  USES test_support nlohmann_json::nlohmann_json)
