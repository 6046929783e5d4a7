gradwire_layer(gradwire_runtime
  SOURCES
    api/group.cpp
    api/handle.cpp
    api/operations.cpp
    api/residual_set.cpp
    api/residual_states.cpp
    api/residuals.cpp
    api/runtime.cpp
    api/timeline.cpp
    connection.cpp
    coordinator.cpp
    driver.cpp
    lane/arrivals.cpp
    lane/device_runner.cpp
    lane/executor.cpp
    lane/host_runner.cpp
    lane/lane.cpp
    lane/norm.cpp
    lane/norm_gate.cpp
    lane/plan.cpp
    lane/runner.cpp
    log.cpp
    negotiation/ballot.cpp
    negotiation/descriptor.cpp
    negotiation/negotiator.cpp
    negotiation/voting.cpp
    negotiation/waiting_room.cpp
    residuals/collector.cpp
    residuals/residual.cpp
    residuals/table.cpp
    settings.cpp
    timeline/timeline.cpp
    timeline/trace_file.cpp
    watchdog.cpp
  USES gradwire_device gradwire_scheduler nlohmann_json::nlohmann_json spdlog::spdlog)
set_property(SOURCE api/runtime.cpp connection.cpp
  PROPERTY COMPILE_DEFINITIONS GRADWIRE_VERSION="${PROJECT_VERSION}")
