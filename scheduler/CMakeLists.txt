gradwire_layer(gradwire_scheduler SOURCES pacer.cpp schedule.cpp slice_queue.cpp)
